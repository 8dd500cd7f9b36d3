"""What balancing costs, and what it gains. Each public function returns samples, in seconds."""

import asyncio
import contextlib
import importlib
import itertools
import random
import socket
import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import requests
import uvloop
from aiohttp import web

from benchmarks.measure import child
from discovery import Discovery, Registration
from discovery.balancing.settings import STRATEGIES
from discovery.integrations.aiohttp import LoadBalancingMiddleware
from discovery.integrations.requests import LoadBalancedSession

CLIENTS = ("requests", "httpx", "httpx-async", "httpx2", "httpx2-async", "aiohttp")


@contextlib.contextmanager
def _listing(ports, weights=1, **settings):
    with Discovery(f"memory://{uuid.uuid4().hex}", **settings) as discovery:
        discovery.registry.register_all([_record(port, 1 + port % weights) for port in ports])
        discovery.choose("orders", key="warm")
        yield discovery


def _record(port, weight=1):
    return Registration(service_id="orders", host="127.0.0.1", port=port, weight=weight)


def choose_seconds(instances, strategy="round_robin", weights=1, samples=15, calls=10_000):
    """One `choose`, among instances that have `weights` different weights."""
    key = "user-7" if strategy == "consistent_hash" else None
    with _listing(range(1, instances + 1), weights, strategy=strategy) as discovery:

        def sample(choose=discovery.choose):
            began = time.perf_counter()
            for _ in range(calls):
                choose("orders", key=key)
            return (time.perf_counter() - began) / calls

        return [sample() for _ in range(samples)]


def choose_after_change_seconds(instances, changes=1, samples=50):
    """The first `choose` after `changes` separate pushes, each of one instance."""
    with _listing(range(1, instances + 1)) as discovery:
        ports, found = iter(range(instances + 1, 65536)), []
        for _ in range(samples):
            for _ in range(changes):
                discovery.registry.register(_record(next(ports)))
            began = time.perf_counter()
            discovery.choose("orders")
            found.append(time.perf_counter() - began)
        return found


def _serve(channel, delays):
    """A port for each delay, on aiohttp's server: the leaner the server, the more balancing shows."""

    async def start(delay):
        async def answer(request):
            if delay:
                await asyncio.sleep(delay)
            return web.Response(text="ok")

        app = web.Application()
        app.router.add_get("/items/{id}", answer)
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner.addresses[0][1]

    async def main():
        channel.send([await start(delay) for delay in delays])
        await asyncio.sleep(600)

    uvloop.run(main())


def _serve_fastapi(channel, delays):
    """Two ports of one app, as most users' instances are built."""
    import uvicorn
    from fastapi import FastAPI

    app = FastAPI()

    @app.get("/items/{number}")
    async def item(number: int):
        return {"id": number}

    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in delays]
    channel.send([each.getsockname()[1] for each in sockets])
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run(sockets)


SERVERS = {"aiohttp": _serve, "FastAPI": _serve_fastapi}


async def _getters(kind, discovery, stack):
    """The plain client's `get` and the balanced one's."""
    if kind == "requests":
        return [
            stack.enter_context(each).get for each in (requests.Session(), LoadBalancedSession(discovery))
        ]
    if kind == "aiohttp":
        sessions = (
            aiohttp.ClientSession(),
            aiohttp.ClientSession(middlewares=[LoadBalancingMiddleware(discovery)]),
        )

        async def get(session, url):
            async with session.get(url) as response:
                await response.read()

        sessions = [await stack.enter_async_context(each) for each in sessions]
        return [lambda url, session=session: get(session, url) for session in sessions]
    name, _, asynchronous = kind.partition("-")
    library, ours = importlib.import_module(name), importlib.import_module(f"discovery.integrations.{name}")
    if asynchronous:
        clients = [library.AsyncClient(trust_env=False)]
        clients.append(library.AsyncClient(transport=ours.AsyncLoadBalancedTransport(discovery)))
        return [(await stack.enter_async_context(each)).get for each in clients]
    clients = library.Client(trust_env=False), library.Client(transport=ours.LoadBalancedTransport(discovery))
    return [stack.enter_context(each).get for each in clients]


def call_seconds(kind, server="aiohttp", calls=2000):
    """Direct calls and balanced ones, in turn, to the same two instances. Returns both lists of latencies."""

    async def run(discovery, ports):
        async with contextlib.AsyncExitStack() as stack:
            direct, balanced = await _getters(kind, discovery, stack)
            found = [], []
            for number in range(-100, calls):
                hosts = f"127.0.0.1:{ports[number % 2]}", "orders"
                sides = list(zip((direct, balanced), hosts, found, strict=True))
                for get, host, latencies in random.sample(sides, 2):  # going second has a cost of its own
                    url, began = f"http://{host}/items/{number}", time.perf_counter()
                    if asyncio.iscoroutine(result := get(url)):
                        await result
                    if number >= 0:
                        latencies.append(time.perf_counter() - began)
            return found

    with child(SERVERS[server], [0, 0]) as process, _listing(ports := process.receive()) as discovery:
        return asyncio.run(run(discovery, ports))


def slow_instance_seconds(strategy, calls=1000, callers=4):
    """Latencies of calls to five instances that take 5 ms, but for one that takes 50."""
    with (
        child(_serve, [0.005] * 4 + [0.05]) as server,
        _listing(server.receive(), strategy=strategy) as discovery,
        LoadBalancedSession(discovery) as session,
        ThreadPoolExecutor(callers) as threads,
    ):

        def call(number):
            began = time.perf_counter()
            session.get(f"http://orders/items/{number}", timeout=10).raise_for_status()
            return time.perf_counter() - began

        return list(threads.map(call, range(calls)))


def main():
    median = statistics.median
    for strategy, weights in [("round_robin", 5), *((name, 1) for name in STRATEGIES)]:
        small, large = (median(choose_seconds(size, strategy, weights, 7)) * 1e6 for size in (10, 10_000))
        print(
            f"choose, {strategy}, {weights} weight(s): {small:.2f} µs among 10, {large:.2f} µs among 10,000"
        )
    for changes in 1, 2:
        after = median(choose_after_change_seconds(10_000, changes)) * 1e6
        print(f"first choose after {changes} change(s) among 10,000: {after:.0f} µs")
    for server, kind in itertools.product(SERVERS, CLIENTS):
        direct, balanced = (median(each) * 1e6 for each in call_seconds(kind, server))
        print(f"{kind} to {server}: direct {direct:.0f} µs, balanced {balanced / direct:.3f} times that")
    for strategy in "round_robin", "least_requests", "peak_ewma":
        p95 = statistics.quantiles(slow_instance_seconds(strategy), n=20)[-1]
        print(f"one slow instance of five, {strategy}: p95 {p95 * 1000:.1f} ms")


if __name__ == "__main__":
    main()
