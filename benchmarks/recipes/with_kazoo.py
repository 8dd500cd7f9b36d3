import atexit
import json

from kazoo.client import KazooClient
from service import NAME, PORT, REGISTRY, app  # noqa: F401

client = KazooClient(REGISTRY)
client.start()
entry = {"name": NAME, "id": str(PORT), "address": "127.0.0.1", "port": PORT}
client.create(f"/services/{NAME}/{PORT}", json.dumps(entry).encode(), ephemeral=True, makepath=True)
atexit.register(client.stop)
