import atexit

import consul
from service import NAME, PORT, REGISTRY, app  # noqa: F401

host, port = REGISTRY.split(":")
agent = consul.Consul(host, int(port)).agent
check = {**consul.Check.tcp("127.0.0.1", PORT, "10s"), "Status": "passing"}
agent.service.register(NAME, service_id=f"{NAME}-{PORT}", address="127.0.0.1", port=PORT, check=check)
atexit.register(agent.service.deregister, f"{NAME}-{PORT}")
