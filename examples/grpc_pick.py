"""Balance gRPC, or any other protocol, with `pick`. Run it: python examples/grpc_pick.py"""

import functools
from concurrent.futures import ThreadPoolExecutor

import grpc

from discovery import Discovery, Registration, ServiceInstance


@functools.cache
def channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])


def who(discovery: Discovery) -> str:
    """An idempotent call, so it tries each instance until one answers."""
    tried: list[ServiceInstance] = []
    while True:
        with discovery.pick("greeter", avoid=tried) as pick:
            try:
                return channel(pick.instance.address).unary_unary("/Greeter/Who")(b"", timeout=10).decode()
            except grpc.RpcError as error:
                if error.code() is not grpc.StatusCode.UNAVAILABLE:
                    raise
                pick.failed()
                tried.append(pick.instance)


def serve(discovery: Discovery, name: str) -> grpc.Server:
    methods = {"Who": grpc.unary_unary_rpc_method_handler(lambda request, context: name.encode())}
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Greeter", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    discovery.registry.register(
        Registration(service_id="greeter", host="127.0.0.1", port=port, scheme="grpc")
    )
    return server


if __name__ == "__main__":
    with Discovery("memory://") as discovery:
        a, b = serve(discovery, "a"), serve(discovery, "b")
        print("both running:", *(who(discovery) for _ in range(4)))
        a.stop(None).wait()
        print("a stopped, and still listed:", *(who(discovery) for _ in range(4)))
        b.stop(None).wait()
