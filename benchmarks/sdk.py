"""What the SDK costs the process that uses it. Each function returns samples, in seconds."""

import subprocess
import sys
import tempfile
import timeit

from benchmarks.clients import record
from discovery import Discovery


def get_instances_seconds(count):
    with Discovery("memory://") as discovery:
        discovery.registry.register_all(record("orders", number) for number in range(count))
        assert len(discovery.client.get_instances("orders")) == count
        timer = timeit.Timer("d.client.get_instances('orders')", globals={"d": discovery})
        return [total / 100_000 for total in timer.repeat(15, 100_000)]


def import_seconds(*modules):
    """In fresh interpreters, taking turns. The first round compiles both, as an install does."""
    code = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as compiled:
        python = [sys.executable, "-I", "-X", f"pycache_prefix={compiled}", "-c"]
        rounds = [
            [float(subprocess.check_output([*python, code.format(name)])) for name in modules]
            for _ in range(21)
        ]
    return list(zip(*rounds[1:], strict=True))
