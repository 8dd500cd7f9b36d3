import asyncio
import atexit
import os
import threading

from service import NAME, PORT, REGISTRY, app  # noqa: F401
from v2.nacos import ClientConfigBuilder, DeregisterInstanceParam, NacosNamingService, RegisterInstanceParam

loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()


def call(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result(20)


folder = os.environ["DISCOVERY_CACHE_DIR"]
config = ClientConfigBuilder().server_address(REGISTRY).log_dir(folder).cache_dir(folder).build()
naming = call(NacosNamingService.create_naming_service(config))
me = {"service_name": NAME, "ip": "127.0.0.1", "port": PORT}
call(naming.register_instance(RegisterInstanceParam(**me)))
atexit.register(lambda: call(naming.deregister_instance(DeregisterInstanceParam(**me))))
