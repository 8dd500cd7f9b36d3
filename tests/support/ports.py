"""Ports that stay free while a server restarts, even when several test runs share the machine."""

import fcntl
import os
import random
import socket
import tempfile
from pathlib import Path

# One byte of this file is locked for each port in use, until the process that took it ends.
_LOCKS = os.open(Path(tempfile.gettempdir(), f"discovery-test-ports-{os.getuid()}"), os.O_CREAT | os.O_RDWR)
_taken = set()


def free_port(also=()):
    """A port below the ephemeral range. `also` lists offsets from it that must be free too."""
    for _ in range(1000):
        port = random.SystemRandom().randrange(10000, 30000)
        if all(_take(port + offset) for offset in (0, *also)):
            return port
    raise RuntimeError("no free port")


def _take(port):
    if port in _taken:
        return False
    try:
        fcntl.lockf(_LOCKS, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
    except OSError:
        return False
    _taken.add(port)
    return True


def is_listening(port, host="127.0.0.1"):
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True
