"""One registry under each kind of work. Every function returns samples, by the name of the figure."""

import contextlib
import itertools
import random
import re
import subprocess
import threading
import time

import requests

from benchmarks.clients import CLIENTS, record
from benchmarks.measure import child, cpu_seconds, memory_bytes, settle
from benchmarks.servers import OURS, started
from discovery import Discovery
from tests.support import require, wait_until

SERVICE_SIZE = 100


def fleet_of(prefix, count):
    return [record(f"{prefix}-{number // SERVICE_SIZE}", number) for number in range(count)]


def hold(channel, system, url):
    """Calls its client's methods on request. What it has registered lives as long as it does."""
    client = CLIENTS[system](url)
    while True:
        method, argument = channel.receive(3600)
        start = time.monotonic()
        result = getattr(client, method)(argument)
        channel.send((start, result))


def ask(holder, method, argument):
    holder.send((method, argument))
    return holder.receive()


def subscribe(channel, system, url, service, count):
    """Each has its own connection. Reports when the last has seen the service at a new size."""
    sizes, agreeing, lock = [None] * count, {}, threading.Lock()

    def saw(index, size):
        now = time.monotonic()
        with lock:
            if sizes[index] != size:
                sizes[index] = size
                agreeing[size] = agreeing.get(size, 0) + 1
                if agreeing[size] == count:
                    agreeing.clear()
                    channel.send((size, now))

    clients = [CLIENTS[system](url) for _ in range(count)]
    for index, client in enumerate(clients):
        client.follow(service, lambda size, index=index: saw(index, size))
    channel.receive(3600)


def until_size(subscribers, size):
    while (report := subscribers.receive())[0] != size:
        pass
    return report[1]


def _changes(system, server, processes, each, most, seconds):
    """An instance joins a service of 100 and leaves, again and again. The first half is the warm-up."""
    service, pid = f"changing-{processes}", server.process.pid
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(child(hold, system, server.url))
        ask(writer, "register_all", [record(service, number) for number in range(SERVICE_SIZE)])
        groups = [
            stack.enter_context(child(subscribe, system, server.url, service, each)) for _ in range(processes)
        ]

        def until_all_have(size):
            last = max(until_size(group, size) for group in groups)
            time.sleep(0.002)  # each change finds the system at rest
            return last

        until_all_have(SERVICE_SIZE)
        delays, marks, deadline = [], [], time.monotonic() + seconds
        while len(delays) < most and (time.monotonic() < deadline or len(delays) < 10):
            newcomer = record(service, SERVICE_SIZE + len(delays))
            marks.append(cpu_seconds(pid))
            start, _ = ask(writer, "register", newcomer)
            delays.append(until_all_have(SERVICE_SIZE + 1) - start)
            ask(writer, "deregister", newcomer)
            until_all_have(SERVICE_SIZE)
    half = len(delays) // 2
    return delays[half:], [(after - before) / 2 for before, after in itertools.pairwise(marks[half:])]


def pushes(system):
    with started(system) as server:
        one, _ = _changes(system, server, 1, 1, most=3000, seconds=15)
        last, cpu = _changes(system, server, 20, 10, most=200, seconds=20)
    return {"push": one, "fan_out_cpu": cpu, "fan_out_last": last}


def registrations(system):
    samples = {"register_each": [], "register_all": []}
    for method, count, warm_up in (("register_each", 4000, 5), ("register_all", 5000, 6)):
        with started(system) as server, child(hold, system, server.url) as writer:
            pid = server.process.pid
            for round_number in range(warm_up + 5):
                before = cpu_seconds(pid)
                ask(writer, method, fleet_of(f"round-{round_number}", count))
                settle(pid, timeout=0.5)
                if round_number >= warm_up:
                    samples[method].append((cpu_seconds(pid) - before) / count)
    return samples


def memory(system, count=100_000):
    with started(system) as server, child(hold, system, server.url) as writer:
        ask(writer, "register_all", fleet_of("warm", 2000))
        settle(pid := server.process.pid)
        before = memory_bytes(pid)
        ask(writer, "register_all", fleet_of("many", count))
        settle(pid)
        return {"memory": [(memory_bytes(pid) - before) / count]}


def lookups(system):
    if not CLIENTS[system].lookup_url:
        return {}
    wrk, samples = require("wrk", "install Debian's wrk"), {}
    with started(system) as server, child(hold, system, server.url) as writer:
        for size in (3, 100):
            ask(writer, "register_all", [record(f"size-{size}", number) for number in range(size)])
            _, url = ask(writer, "lookup_url", f"size-{size}")
            assert requests.get(url, proxies={"http": ""}).text.count("1.4.2") == size
            runs = [subprocess.check_output([wrk, "-t1", "-c32", "-d1s", url], text=True) for _ in range(6)]
            assert not any("Non-2xx" in run for run in runs), runs
            samples[f"lookups_{size}"] = [
                float(re.search(r"Requests/sec:\s*(\S+)", run)[1]) for run in runs[1:]
            ]
    return samples


def _provider(channel, url, service):
    Discovery(url).registry.register(record(service, 1))
    channel.receive(3600)


def crashes(system):
    """Through our SDK on every registry, with its default settings."""
    if system == "etcd":
        return {}
    with started(system) as server, Discovery(server.url) as caller:
        delays, deadline = [], time.monotonic() + 20
        while len(delays) < 3 or (len(delays) < 15 and time.monotonic() < deadline):
            service, seen = f"crashing-{len(delays)}", []
            caller.client.subscribe(
                service, lambda new, seen=seen: seen.append((new.instances, time.monotonic()))
            )
            with child(_provider, server.url, service):
                wait_until(lambda seen=seen: seen and seen[-1][0])
                time.sleep(random.uniform(0.1, 0.2 if system == OURS else 2))  # anywhere between heartbeats
                killed_at = time.monotonic()
            wait_until(lambda seen=seen: not seen[-1][0], 120)
            delays.append(seen[-1][1] - killed_at)
    return {"crash": delays}
