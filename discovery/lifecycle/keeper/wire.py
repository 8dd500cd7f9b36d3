"""What workers and the keeper tell each other, and the socket on which they do.

Messages are pickled, so that a backend's own kind of registration arrives whole. That is safe only
because the socket lies in a folder that no other user can enter.
"""

import contextlib
import os
import pickle
import socket
import stat
import tempfile
import threading
from typing import Any, NamedTuple

from discovery.backend import Backend
from discovery.errors import ConfigurationError, DiscoveryError
from discovery.lifecycle.entry import Records
from discovery.model import Registration, Status
from discovery.settings import Settings
from discovery.url import RegistryUrl

VERSION = 1
RUN_SOCKET = f"_DISCOVERY_RUN_SOCKET_V{VERSION}"
"""`discovery run` sets this for its command, and is its keeper."""
RUN_NAME = "_DISCOVERY_RUN_NAME"

_MAX_FOLDER = 60  # a socket's whole path has about 100 bytes


class Master(NamedTuple):
    """The process that lives as long as the server does."""

    pid: int
    addresses: tuple[Any, ...] = ()
    """Where it listens, if it stops doing so before it stops its workers."""
    reloads: bool = False
    """It stops its worker in the same way whether or not it will start another."""


# To the keeper


class Join(NamedTuple):
    pid: int
    master: Master
    backend: type[Backend]
    url: RegistryUrl
    settings: Settings
    records: Records
    healthy: bool
    status: Status
    """The owner's, should this keeper replace one that was killed."""


class Report(NamedTuple):
    healthy: bool


class Write(NamedTuple):
    number: int
    method: str
    arguments: tuple[Any, ...]


class Leave(NamedTuple):
    signalled: bool


class Expect(NamedTuple):
    """To `discovery run`: the command has a hook, which will join."""


# To a worker


class Standing(NamedTuple):
    registration: Registration | None
    error: DiscoveryError | None
    status: Status


class Written(NamedTuple):
    number: int
    error: DiscoveryError | None


class Left(NamedTuple):
    drain: float


class Dismiss(NamedTuple):
    """`discovery run` is about to deregister."""


class Refuse(NamedTuple):
    """`discovery run` holds another port."""


class Channel:
    """Whole messages over a socket. One that has broken drops what is sent, and receives None."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(len(data).to_bytes(4) + data)

    def receive(self) -> object:
        try:
            return pickle.loads(self._read(int.from_bytes(self._read(4))))
        except (OSError, EOFError):
            return None

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data))):
                raise EOFError
            data += more
        return data


def connect(path: str) -> Channel:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(None)  # whatever default the app has set
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return Channel(connection)


def listen(path: str) -> socket.socket:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(1024)
    return listener


def alias_for(master: int) -> str:
    """Another name for the socket of that master's keeper, for a worker that does not know its port yet."""
    return f"{private_folder()}/v{VERSION}-master-{master}"


def is_kept(master: int) -> bool:
    if os.name != "posix":
        return False
    try:
        connect(alias_for(master)).close()
    except (OSError, ConfigurationError):
        return False
    return True


def private_folder() -> str:
    """The same for every worker. A container with a read-only root still has /dev/shm."""
    bases = ["/tmp", "/dev/shm"]
    with contextlib.suppress(FileNotFoundError):
        bases.insert(0, tempfile.gettempdir())
    for base in bases:
        folder = os.path.join(base, f"discovery-{os.geteuid()}")
        with contextlib.suppress(OSError):
            if len(os.fsencode(folder)) <= _MAX_FOLDER:
                os.makedirs(folder, mode=0o700, exist_ok=True)
                found = os.lstat(folder)
                if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077:
                    return folder
    raise ConfigurationError(f"cannot make a private folder in any of {', '.join(bases)}: set TMPDIR")
