"""Clocks, memory, and child processes, so that no side of a benchmark shares an interpreter with another."""

import contextlib
import multiprocessing
import time

import psutil

_SPAWN = multiprocessing.get_context("spawn")


def cpu_seconds(pid):
    """All threads, user and system, from the kernel's nanosecond clock for that process (Linux)."""
    return time.clock_gettime(~pid << 3 | 2)


def memory_bytes(pid):
    return psutil.Process(pid).memory_info().rss


def settle(pid, timeout=20):
    """Wait until the process is nearly idle, so that work it put off is counted where it belongs."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        before = cpu_seconds(pid)
        time.sleep(0.1)
        if cpu_seconds(pid) - before < 0.005:
            return


class Channel:
    def __init__(self, connection, pid=None):
        self.send, self._connection, self.pid = connection.send, connection, pid

    def receive(self, timeout=300):
        if not self._connection.poll(timeout):
            raise TimeoutError("the other process said nothing")
        return self._connection.recv()


def _run(function, connection, arguments):
    with contextlib.suppress(EOFError):
        function(Channel(connection), *arguments)


@contextlib.contextmanager
def child(function, *arguments):
    """Run `function(channel, *arguments)` in a fresh interpreter, and kill it at the end of the block."""
    ours, theirs = _SPAWN.Pipe()
    process = _SPAWN.Process(target=_run, args=(function, theirs, arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        yield Channel(ours, process.pid)
    finally:
        process.kill()
        process.join()
