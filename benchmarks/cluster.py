"""Three nodes: how soon a change crosses, what 100,000 instances cost, and how soon faults heal."""

import contextlib
import os
import signal
import statistics
import sys
import time

from benchmarks.clients import record
from benchmarks.measure import child, cpu_seconds, memory_bytes, settle
from benchmarks.registries import SERVICE_SIZE, ask, fleet_of, hold, subscribe, until_size
from benchmarks.report import show, table, verdict
from benchmarks.servers import OURS
from tests.cluster.fleet import Fleet, random_faults
from tests.cluster.harness import Nodes
from tests.support import wait_until
from tests.support.etcd import Etcd, EtcdCluster


def latency(members=3, changes=1000):
    """Seconds from a write until a subscriber has it: through two nodes, and with bare gRPC on the same etcd.

    etcd keeps its data on disk, as it does in production. The two take turns, so that noise strikes both.
    """
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(EtcdCluster(members))
        first, second, _ = cluster = stack.enter_context(Nodes(etcd))
        # Writer and subscriber use the same members of etcd on both routes.
        used = [f"http://{node.call('GET', '/v1/summary')['cluster']['etcd']}" for node in cluster]
        routes = {}
        for system, write_at, read_at in ((OURS, first.url, second.url), ("etcd", *used[:2])):
            writer = stack.enter_context(child(hold, system, write_at))
            ask(writer, "register_all", [record("changing", number) for number in range(SERVICE_SIZE)])
            subscriber = stack.enter_context(child(subscribe, system, read_at, "changing", 1))
            until_size(subscriber, SERVICE_SIZE)
            routes[system] = writer, subscriber
        delays = {system: [] for system in routes}
        for number in range(SERVICE_SIZE, SERVICE_SIZE + changes):
            for system, (writer, subscriber) in routes.items():
                start, _ = ask(writer, "register", record("changing", number))
                delays[system].append(until_size(subscriber, SERVICE_SIZE + 1) - start)
                time.sleep(0.003)  # each change finds the system at rest
                ask(writer, "deregister", record("changing", number))
                until_size(subscriber, SERVICE_SIZE)
                time.sleep(0.003)
        return delays[OURS][changes // 5 :], delays["etcd"][changes // 5 :]


def capacity(count=100_000):
    """Samples by title, each with its unit. The instances are registered in thirds, one at each node."""
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd())
        cluster = stack.enter_context(Nodes(etcd))
        first = cluster.nodes[0]
        writers = [stack.enter_context(child(hold, OURS, node.url)) for node in cluster]
        found, fleet = {}, fleet_of("many", count)

        @contextlib.contextmanager
        def until_all_list(title, wanted):
            start = time.monotonic()
            yield
            for node in cluster:
                while (
                    wait_until(lambda node=node: node.call("GET", "/v1/summary"), 60)["instances"] != wanted
                ):
                    assert time.monotonic() - start < 120, title
                    time.sleep(0.1)
            found[title] = [time.monotonic() - start], "s"

        def of_each(measure):
            return [measure(server.process.pid) for server in (*cluster, etcd)]

        def note(title, values, unit):
            found[f"{title}: a node"], found[f"{title}: etcd"] = (values[:-1], unit), (values[-1:], unit)

        empty = of_each(memory_bytes)
        note("Memory, empty", empty, "B")
        with until_all_list("Registered, and listed by every node", count):
            for number, writer in enumerate(writers):
                writer.send(("register_all", fleet[number :: len(writers)]))
        of_each(settle)
        grown = zip(of_each(memory_bytes), empty, strict=True)
        note("Memory per instance", [(after - before) / count for after, before in grown], "B")
        size = (etcd.folder / "data/member/snap/db").stat().st_size
        found["etcd's database per instance"] = [size / count], "B"

        revision, busy = cluster.revision(), of_each(cpu_seconds)
        time.sleep(10)
        used = zip(of_each(cpu_seconds), busy, strict=True)
        note("CPU per second at rest", [(after - before) / 10 for after, before in used], "ms")
        found["Writes to etcd at rest"] = [(cluster.revision() - revision) / 10], "/s"

        with until_all_list("A node restarts, and serves everything", count):
            first.stop()
            cluster.start(first)
        cluster.wait_until_whole()
        with until_all_list(
            "A third of them crash, and every node knows", count - len(fleet[1 :: len(writers)])
        ):
            os.kill(writers[1].pid, signal.SIGKILL)
        return found


def healing(seed=2, rounds=12):
    """Seconds from the end of two random faults until all nodes agree with what runs. Needs root."""
    with Fleet(lan=True) as fleet:
        delays = random_faults(fleet, seed, rounds)
        assert not fleet.traffic.failures, fleet.traffic.failures
        return delays


def report():
    rows = []
    for members in (1, 3):
        ours, theirs = latency(members)
        ratio = statistics.median(ours) / statistics.median(theirs)
        outcome = f"{show(theirs, 'µs')} on etcd itself: {ratio:.2f}x; 1.5x is {verdict(ratio <= 1.5)}"
        rows.append(
            [f"A change reaches another node's subscriber, etcd of {members}", show(ours, "µs"), outcome]
        )
    rows += [[f"100,000 instances. {title}", show(*figure), ""] for title, figure in capacity().items()]
    if os.geteuid() == 0:
        worst = max(healing())  # not the median: many faults leave nothing to agree on
        outcome = f"5 s is {verdict(worst <= 5)}"
        rows.append(["Agreement after two random faults, at worst", show([worst], "s"), outcome])
    return table(["A cluster of three nodes", "Result", "Target"], rows)


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        text = report()
    print(text)
