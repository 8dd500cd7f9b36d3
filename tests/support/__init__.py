"""What many tests share: waiting, ports, processes, and programs that may not be installed."""

from discovery.testing.waiting import await_until, wait_until
from tests.support.ports import free_port, is_listening
from tests.support.processes import BIN, Process, require, unavailable

__all__ = [
    "BIN",
    "Process",
    "await_until",
    "free_port",
    "is_listening",
    "require",
    "unavailable",
    "wait_until",
]
