"""Each interface on a small and on a large input: time should grow no faster than the job."""

import asyncio
import contextlib
import queue
import resource
import statistics
import subprocess
import time

import aiohttp
import msgspec
import requests
import uvloop

from benchmarks.clients import record
from benchmarks.measure import child
from benchmarks.report import show, table
from discovery import Discovery
from tests.support import BIN, free_port, wait_until
from tests.support.registries import real_registry
from tests.support.registries.native import Server


class _Times(dict):
    @contextlib.contextmanager
    def of(self, title):
        start = time.perf_counter()
        yield
        self.setdefault(title, []).append(time.perf_counter() - start)


@contextlib.contextmanager
def _through_the_sdk(times, url, size, changes=15):
    """Leaves a service of `size` instances registered for the length of the block."""
    name = f"large-{size}"
    records = [record(name, number) for number in range(size + changes)]
    with Discovery(url, timeout=60) as provider, Discovery(url, timeout=60) as caller:
        for each in (provider, caller):
            each.client.get_services()
        with times.of("`register_all`, the service"):
            provider.registry.register_all(records[:size])
        wait_until(lambda: len(provider.backend.get_instances(name)) == size)
        sizes = queue.SimpleQueue()
        with times.of("Its first lookup"):
            caller.client.get_instances(name)
        caller.client.subscribe(name, lambda snapshot: sizes.put(len(snapshot.instances)))
        for count in range(size + 1, size + changes + 1):
            with times.of("One more, until a subscriber has it"):
                provider.registry.register(records[count - 1])
                while sizes.get(timeout=60) != count:
                    pass
        yield name
        with times.of("`deregister_all`, the service"):
            provider.registry.deregister_all(records)


async def _register_async(url, records):
    async with Discovery(url) as discovery:
        await asyncio.gather(*map(discovery.registry.aregister, records))


def _fleet(size):
    """A fleet of `size` instances, with a tenth as many again in one service."""
    times, nacos_port = _Times(), free_port(also=[1000])
    records = [record(f"service-{number // 100}", number) for number in range(size)]
    with (
        Server("--nacos-port", nacos_port) as server,
        Discovery(server.url) as provider,
        Discovery(server.url) as caller,
        requests.Session() as http,
    ):
        http.trust_env = False
        with times.of("`register_all`, the fleet"):
            provider.registry.register_all(records)
        with times.of("`aregister` at once, a tenth of the fleet, and closing"):
            asyncio.run(
                _register_async(server.url, [record("async", number) for number in range(size // 10)])
            )
        with times.of('`subscribe("*")`, the fleet'):
            seen = set()
            caller.client.subscribe("*", lambda snapshot: seen.add(snapshot.service_id))
            wait_until(lambda: len(seen) >= size // 100, 120)
        caller.close()
        with _through_the_sdk(times, server.url, size // 10) as name:
            for title, url in {
                "REST, the service": f"{server.http}/v1/services/{name}/instances",
                "Nacos door, the service": f"http://127.0.0.1:{nacos_port}/nacos/v1/ns/instance/list?serviceName={name}",
                "Console, the summary": f"{server.http}/v1/summary",
                "Console, a page of services": f"{server.http}/v1/catalog?limit=50",
                "Console, a search of the fleet": f"{server.http}/v1/instances?limit=50&q=127.0.0.77",
                "`/metrics`": f"{server.http}/metrics",
                "Prometheus targets, the fleet": f"{server.http}/v1/prometheus",
            }.items():
                for _ in range(3):
                    with times.of(title):
                        http.get(url).raise_for_status()
            for command in (["services"], ["instances", name]):
                with times.of(f"`discovery {command[0]}`"):
                    subprocess.run(
                        [BIN / "discovery", *command, "--url", server.url], check=True, capture_output=True
                    )
        server.kill()
        server.start_empty()
        with times.of("The fleet listed again after a restart"):
            wait_until(lambda: http.get(f"{server.http}/v1/summary").json()["instances"] == size, 120)
    return times


def _crowd(channel, url, count):
    """Connections that each hold an instance and follow a service of 50. As many SDKs would not fit here."""

    async def member(session, number):
        me = record(f"service-{number // 50}", number)
        link = await session.ws_connect(f"{url}/v1/connect")
        requests = [
            {"op": "publish", "id": 1, "instances": [me]},
            {"op": "subscribe", "id": 2, "service": me.service_id},
        ]
        await link.send_str(msgspec.json.encode(requests).decode())
        seen = set()
        async for message in link:
            pushes = msgspec.json.decode(message.data)
            for push in pushes if isinstance(pushes, list) else [pushes]:
                seen.update(each["instance_id"] for each in push.get("changed", ()))
            if len(seen) == 50 and number in waiting:
                waiting.remove(number)
                if not waiting:
                    channel.send("all")

    async def main():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(member(session, number) for number in range(count)))

    waiting = set(range(count))
    channel.send("ready")
    uvloop.run(main())


def _storm(count):
    times = _Times()
    with Server() as server, child(_crowd, server.http, count) as crowd:
        crowd.receive()
        with times.of("A twentieth as many clients connect at once, register, and see each other"):
            crowd.receive()
    return times


def native():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    columns = [_fleet(size) | _storm(size // 20) for size in (1000, 10_000, 100_000)]
    rows = [
        [title, *(show([statistics.median(times[title])], "ms") for times in columns)] for title in columns[0]
    ]
    return table(["The fleet; the service is a tenth of it", "1,000", "10,000", "100,000"], rows)


def backends():
    rows = []
    for scheme in ("native", "zookeeper", "dubbo", "consul", "nacos", "eureka"):
        with real_registry(scheme) as server:
            for size in (10, 1000):
                with _through_the_sdk(times := _Times(), server.url, size, changes=5):
                    pass
                rows.append(
                    [scheme, size, *(show([statistics.median(each)], "ms") for each in times.values())]
                )
    return table(["Backend", "Instances", *times], rows)
