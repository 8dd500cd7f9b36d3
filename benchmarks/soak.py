"""Churn for 20 minutes, or for the minutes given. Exits with 1 if memory, threads or open files grow."""

import contextlib
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import deque

import psutil
import requests

from benchmarks.clients import record
from benchmarks.report import table
from discovery import Discovery
from tests.support.registries.native import Server

# Each gauge, and how far its last quarter may stand above its second, the first being the warm-up.
GAUGES = {
    "memory (MB)": (lambda process: process.memory_info().rss / 1e6, 3),
    "threads": (psutil.Process.num_threads, 4),
    "open files": (psutil.Process.num_fds, 4),
}


def churn(server, cache):
    """Each step brings new names, ids, connections and subscriptions, and drops old ones."""
    chance, held = random.Random(1), deque()
    with (
        Discovery(server.url, cache_dir=cache) as provider,
        Discovery(server.url, cache_dir=cache) as caller,
        caller.client.subscribe("*", lambda snapshot: None),
        requests.Session() as http,
    ):
        http.trust_env = False
        provider.registry.register_all(record("steady", number) for number in range(100))
        for step in itertools.count(100):
            held.append([record(name, step) for name in ("steady", f"passing-{step // 10}")])
            provider.registry.register_all(held[-1])
            if len(held) > 500:
                provider.registry.deregister_all(held.popleft())
            with (
                caller.client.subscribe(f"passing-{step // 10}", lambda snapshot: None),
                caller.pick("steady"),
            ):
                pass
            if chance.random() < 0.2:
                with Discovery(server.url, cache_dir=cache) as visitor:
                    visitor.registry.register(record("visiting", step))
                    visitor.choose("visiting")
                leased = {"host": "127.0.0.1", "port": 80, "instance_id": str(step), "ttl": 1}
                http.post(f"{server.http}/v1/services/leased/instances", json=leased).raise_for_status()
            yield


def main(minutes):
    with (
        Server() as server,
        tempfile.TemporaryDirectory() as cache,
        contextlib.closing(churn(server, cache)) as steps,
    ):
        processes = {"server": psutil.Process(server.process.pid), "SDK": psutil.Process()}
        readings = {(side, gauge): [] for side in processes for gauge in GAUGES}
        deadline = time.monotonic() + 60 * minutes
        while time.monotonic() < deadline:
            for _ in range(40):
                next(steps)
                time.sleep(0.02)
            for (side, gauge), values in readings.items():
                values.append(GAUGES[gauge][0](processes[side]))
    rows, grew = [], False
    for (side, gauge), values in readings.items():
        quarters = [
            statistics.median(values[len(values) * n // 4 : len(values) * (n + 1) // 4]) for n in range(4)
        ]
        grew |= quarters[3] - quarters[1] > GAUGES[gauge][1]
        rows.append([f"{side}, {gauge}", *(f"{value:.3g}" for value in quarters)])
    print(table([f"{40 * len(values):,} steps", "1st quarter", "2nd", "3rd", "4th"], rows))
    return int(grew)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 20))
