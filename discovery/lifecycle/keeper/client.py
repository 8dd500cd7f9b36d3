"""A worker's side: finds or starts the keeper, and tells it all again if it is replaced."""

import contextlib
import hashlib
import itertools
import logging
import os
import queue
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable

from discovery.errors import DiscoveryError, RegistryUnavailableError
from discovery.facade import Discovery
from discovery.interfaces import ServiceRegistry
from discovery.lifecycle.entry import ACKNOWLEDGE_SECONDS, Records, drain_seconds
from discovery.lifecycle.keeper import wire
from discovery.lifecycle.keeper.masters import NEWCOMER_SECONDS, Watched
from discovery.model import Registration, Status

logger = logging.getLogger("discovery")

_clients: "weakref.WeakSet[KeeperClient]" = weakref.WeakSet()


class KeeperClient(ServiceRegistry):
    """A `Holder`, and the registry to which the worker's own writes for its entry are sent."""

    def __init__(
        self,
        discovery: Discovery,
        master: wire.Master,
        *,
        on_change: Callable[[], object],
        on_dismiss: Callable[[], object],
        signalled: Callable[[], bool],
    ) -> None:
        self._discovery = discovery
        self._master = master
        self._on_change = on_change
        self._on_dismiss = on_dismiss
        self._signalled = signalled
        self._run_socket = os.environ.get(wire.RUN_SOCKET)
        self._lock = threading.Lock()
        self._channel: wire.Channel | None = None
        self._records: Records = ()
        self._healthy = False
        self._status = Status.UP
        self._delegated: set[Registration] = set()
        self._leave: wire.Leave | None = None
        self._left: queue.Queue[float] = queue.Queue()
        self._numbers = itertools.count()
        self._writes: dict[int, queue.Queue[DiscoveryError | None]] = {}
        self._joined = threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, name="discovery-keeper", daemon=True)
        self.registration: Registration | None = None
        self.error: DiscoveryError | None = None
        _clients.add(self)

    def hold(self, records: Records, healthy: bool) -> None:
        with self._lock:
            first, changed = not self._records, healthy != self._healthy
            self._records, self._healthy = records, healthy
            if changed and self._channel:
                self._channel.send(wire.Report(healthy))
        if first:
            self._delegate(records[0])
            self._thread.start()

    def release(self) -> float:
        with self._lock:
            self._leave = leave = wire.Leave(self._signalled())
            if self._channel:
                self._channel.send(leave)
            elif not leave.signalled or not self._thread.is_alive():
                return 0.0
        try:
            return self._left.get(timeout=ACKNOWLEDGE_SECONDS + (NEWCOMER_SECONDS + 1) * leave.signalled)
        except queue.Empty:
            return 0.0

    def close(self) -> None:
        self._closed.set()
        for registration in self._delegated:
            self._discovery.registry.delegate(registration, None)
        if channel := self._channel:
            channel.interrupt()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(0.2)

    def register(self, registration: Registration) -> None:
        self._write("register", registration)

    def deregister(self, registration: Registration) -> None:
        self._write("deregister", registration)

    def set_status(self, registration: Registration, status: Status) -> None:
        self._write("set_status", registration, status)

    def get_status(self, registration: Registration) -> Status:
        return self._discovery.registry.get_status(registration)

    def _delegate(self, registration: Registration) -> None:
        self._delegated.add(registration)
        self._discovery.registry.delegate(registration, self)

    def _write(self, method: str, *arguments: object) -> None:
        number, timeout = next(self._numbers), self._discovery.settings.timeout
        reply = self._writes[number] = queue.Queue()
        try:
            if self._joined.wait(timeout) and (channel := self._channel):
                channel.send(wire.Write(number, method, arguments))
                with contextlib.suppress(queue.Empty):
                    if error := reply.get(timeout=timeout + 0.5):
                        raise error
                    return
            raise RegistryUnavailableError(
                "the process that holds this server's entry did not answer in time"
            )
        finally:
            del self._writes[number]

    def _work(self) -> None:
        master, failures = Watched(self._master.pid), 0
        while master.alive and not self._closed.is_set():
            try:
                failures = 0 if self._converse(self._connect()) else failures + 1
                problem = "it ended at once"
            except Exception as error:
                failures, problem = failures + 1, repr(error)
            self.error = RegistryUnavailableError(f"no process holds this server's entry: {problem}")
            if failures == 3:
                logger.error("%r is not registered: %s", self._records[0].service_id, self.error)
            if self._leave:
                break
            self._closed.wait(min(10.0, 0.01 * 3 ** min(failures, 10)))
        self._left.put(drain_seconds(self._discovery) if self._leave and self._leave.signalled else 0.0)

    def _converse(self, channel: wire.Channel) -> bool:
        """Until the keeper or this worker ends. Returns whether the keeper said anything."""
        heard = False
        try:
            with self._lock:
                backend = self._discovery.backend
                where = type(backend), backend.url, backend.settings
                what = self._records, self._healthy, self._status
                channel.send(wire.Join(os.getpid(), self._master, *where, *what))
                if self._leave:
                    channel.send(self._leave)
                self._channel = channel
            self._joined.set()
            while not self._closed.is_set() and (message := channel.receive()) is not None:
                heard = True
                self._hear(message)
        finally:
            self._joined.clear()
            self._channel = None
            channel.close()
        return heard

    def _hear(self, message: object) -> None:
        match message:
            case wire.Standing(registration, error, status):
                if registration:
                    self._delegate(registration)  # the keeper holds on to the first worker's id
                    if not self.registration:
                        logger.info("%r is registered at %s", registration.service_id, registration.address)
                self.registration, self.error, self._status = registration, error, status
                self._on_change()
            case wire.Written(number, error) if reply := self._writes.get(number):
                reply.put(error)
            case wire.Left(drain):
                self._left.put(drain)
            case wire.Dismiss():
                threading.Thread(target=self._on_dismiss, name="discovery-dismiss", daemon=True).start()
            case wire.Refuse():
                self._run_socket = None

    def _connect(self) -> wire.Channel:
        if self._run_socket:
            try:
                return wire.connect(self._run_socket)
            except OSError as error:
                logger.warning("cannot reach `discovery run`, so the app registers itself: %s", error)
                self._run_socket = None
        import fcntl

        own, settings = self._records[0], self._discovery.settings
        identity = socket.gethostname(), settings.url, settings.namespace, own.service_id, own.address
        folder = wire.private_folder()
        path = f"{folder}/v{wire.VERSION}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}"
        # Whoever finds nobody listening binds the socket before letting go, so there is only one keeper.
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return wire.connect(path)
            listener = wire.listen(path)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)
            os.close(lock)
        with listener:
            _start_keeper(listener, own)
            return wire.connect(path)

    def _abandon(self) -> None:
        if self._channel:
            self._channel.close()


def announce_hook() -> None:
    """Tell `discovery run` to wait for the app's own record and health."""
    with (
        contextlib.suppress(OSError),
        contextlib.closing(wire.connect(os.environ[wire.RUN_SOCKET])) as channel,
    ):
        channel.send(wire.Expect())


def _start_keeper(listener: socket.socket, own: Registration) -> None:
    python = sys.executable
    if "uwsgi" in sys.modules and "python" not in os.path.basename(python):
        python = os.path.join(sys.prefix, "bin", "python{}.{}".format(*sys.version_info))
    subprocess.run(
        # The last two arguments are for whoever reads `ps`.
        [
            python,
            "-P",
            "-m",
            "discovery.lifecycle.keeper",
            str(listener.fileno()),
            own.service_id,
            own.address,
        ],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        check=True,
    )


def _after_fork() -> None:
    # A worker's child must not keep the worker's place.
    for client in list(_clients):
        client._abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
