"""Runs the named parts, or all of them, and prints Markdown. The chart and the servers' logs go to build/."""

import contextlib
import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import balancing, cluster, deploys, registries, scale, sdk
from benchmarks.report import Figure, chart, comparison, show, table, verdict
from benchmarks.servers import OURS, SERVERS

BUILD = Path(__file__).parents[1] / "build"

FIGURES = {
    "push": Figure("A change reaching one subscriber", "µs", 2),
    "fan_out_cpu": Figure("Server CPU, one change to 200 subscribers", "ms", 3),
    "fan_out_last": Figure("The last of those 200 has it", "ms", 1),
    "register_each": Figure("Server CPU per registration, 64 at a time", "µs", 3),
    "register_all": Figure("Server CPU per registration, in batches", "µs", 2),
    "memory": Figure("Server memory per instance", "B", 2),
    "lookups_3": Figure("HTTP lookups, 3 instances", "/s", 2, ("Consul",)),
    "lookups_100": Figure("HTTP lookups, 100 instances", "/s", 2, ("Consul",)),
    "crash": Figure("kill -9 until callers know", "ms", 100, ("Consul", "ZooKeeper")),
}
median = statistics.median


def against_peers():
    results = {system: {} for system in SERVERS}
    for work in (
        registries.pushes,
        registries.registrations,
        registries.memory,
        registries.lookups,
        registries.crashes,
    ):
        for system, found in results.items():
            print(f"{work.__name__}: {system}", file=sys.stderr)
            found |= work(system)
    chart(FIGURES, results, BUILD / "benchmarks.svg")
    singles = {peer: median(found["register_each"]) for peer, found in results.items() if peer != OURS}
    best = min(singles, key=singles.get)
    gain = singles[best] / median(results[OURS]["register_all"])
    return (
        f"{comparison(FIGURES, results)}\n"
        f"`register_all` against the best peer's single registrations ({best}): "
        f"{gain:.1f}x; the target of 10x is {verdict(gain >= 10)}.\n"
    )


def in_process():
    rows = []
    for size in (10, 10_000):
        for title, samples, limit in (
            ("`get_instances`", sdk.get_instances_seconds(size), 0.5e-6),
            ("`choose`", balancing.choose_seconds(size), 2e-6),
        ):
            outcome = f"{show([limit], 'µs')}, {verdict(median(samples) <= limit)}"
            rows.append([f"{title}, {size:,} instances", show(samples, "µs"), "", "", outcome])
    rows.append(
        [
            "The first `choose` after a change, 10,000 instances",
            show(balancing.choose_after_change_seconds(10_000), "µs"),
            "",
            "",
            "",
        ]
    )

    def compare(title, ours, theirs, unit, limit):
        ratio = median(ours) / median(theirs)
        rows.append(
            [
                title,
                show(ours, unit),
                show(theirs, unit),
                f"{ratio:.2f}",
                f"{limit}, {verdict(round(ratio, 2) <= limit)}",
            ]
        )

    compare(
        "`import discovery`, against `import requests`",
        *sdk.import_seconds("discovery", "requests"),
        "ms",
        0.5,
    )
    for server, client in itertools.product(reversed(balancing.SERVERS), balancing.CLIENTS):
        direct, balanced = balancing.call_seconds(client, server)
        compare(f"A balanced call, against a direct one: {client} to {server}", balanced, direct, "µs", 1.05)
    p95 = [
        statistics.quantiles(balancing.slow_instance_seconds(name), n=20)[-1:]
        for name in ("peak_ewma", "round_robin")
    ]
    compare("p95 with one slow instance of five: `peak_ewma`, against round robin", *p95, "ms", 0.5)
    return table(["Work", "Ours", "Against", "Ratio", "Target"], rows)


def rolling_restarts():
    rows = [
        [system, *("{} of {:,}".format(*counts) if counts else "" for counts in both)]
        for system, *both in deploys.failures()
    ]
    return table(["Registry", "Failed with `enable_discovery`", "Failed with a hand-written recipe"], rows)


PARTS = {
    "peers": against_peers,
    "sdk": in_process,
    "deploys": rolling_restarts,
    "cluster": cluster.report,
    "scale": scale.native,
    "backends": scale.backends,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"unknown part {unknown.pop()!r}; there are {', '.join(PARTS)}")
    BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as cache, open(BUILD / "benchmarks.log", "w") as log:
        os.environ["DISCOVERY_CACHE_DIR"] = cache
        for name in sys.argv[1:] or PARTS:
            with contextlib.redirect_stdout(log):
                text = PARTS[name]()
            print(f"## {name}\n\n{text}", flush=True)
