"""One connection to ZooKeeper at a time, and the session that outlives it."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from kazoo import exceptions
from kazoo.client import KazooClient
from kazoo.protocol.serialization import CloseInstance, Sync
from kazoo.protocol.states import KazooState, KeeperState

from discovery.errors import AuthError, ClosedError, DiscoveryError, RegistryUnavailableError, ValidationError
from discovery.model import join_address
from discovery.url import RegistryUrl

from .transport import Transport

DEFAULT_PORT = 2181
_GOODBYE_SECONDS = 0.25

# kazoo warns at each attempt to connect, and its debug lines hold the password.
_SILENT = logging.Logger("kazoo", logging.CRITICAL + 1)

_LOST = (exceptions.ConnectionLoss, exceptions.SessionExpiredError, exceptions.SessionMovedError)
_REFUSED = (
    exceptions.NoAuthError,
    exceptions.AuthFailedError,
    exceptions.InvalidACLError,
    exceptions.SessionClosedRequireSaslError,
)

Session = tuple[int, bytes]
"""A session's id and password."""


class Observer(Protocol):
    """Neither call may wait."""

    def touch(self, path: str) -> None: ...

    def fail(self, error: DiscoveryError) -> None: ...


class _Replies:
    """Collects the answers to a batch of requests. ZooKeeper answers in order."""

    def __init__(self, connection: "Connection", count: int) -> None:
        self.values: list[Any] = []
        self.done = threading.Event()
        self._connection, self._count = connection, count

    def set(self, value: object) -> None:
        self.values.append(value)
        self._connection.answered_at = time.monotonic()
        if len(self.values) == self._count:
            self.done.set()

    def set_exception(self, error: Exception) -> None:
        if isinstance(error, _LOST):
            self.done.set()
        else:
            self.set(error)


class Connection:
    """A kazoo client that is used until its first break, and then replaced.

    One that reconnected by itself would be refused for ever by a server that has lost its data.
    """

    def __init__(
        self,
        url: RegistryUrl,
        timeout: float,
        session_timeout: float,
        on_lost: Callable[[], None],
        session: Session | None,
    ) -> None:
        self.session = session
        """The one to resume until this connects, and then the one that the server granted."""
        self.error: DiscoveryError | None = None
        """Why the connection is over, once it is."""
        self.answered_at = 0.0
        self._url, self._timeout, self._on_lost = url, timeout, on_lost
        self._lock = threading.Lock()
        self._settled = threading.Event()
        self._waiting: set[_Replies] = set()
        self._observers: dict[str, set[Observer]] = {}
        hosts = [join_address(*address) for address in url.addresses(DEFAULT_PORT)]
        self.transport = Transport(url.ssl_context() if url.tls else None, timeout, len(hosts), self._break)
        self._client = KazooClient(
            hosts,
            timeout=session_timeout,
            client_id=session,
            handler=self.transport,
            auth_data={("digest", f"{url.username}:{url.password or ''}")} if url.username else None,
            # Two rounds of the hosts: the first may only learn that the session has expired.
            connection_retry={"max_tries": 2, "delay": 0},
            logger=_SILENT,
        )
        self._client.add_listener(self._on_state)

    def start(self) -> None:
        self._client.start_async()

    def wait_until_open(self) -> None:
        if not self._settled.wait(self._timeout):
            raise RegistryUnavailableError(f"{self._url} did not answer in time")
        self._check_alive()

    @property
    def session_id(self) -> int:
        return self.session[0] if self.session else -1

    def call(self, requests: Sequence[Any], *expected: type[Exception]) -> list[Any]:
        """Send the requests together, and return the answers. An `expected` error is an answer too."""
        if not requests:
            return []
        replies, started = self._send(requests), time.monotonic()
        try:
            self._check_alive()
            # A large batch may take longer than the timeout, but the server may not be silent for that long.
            while not replies.done.wait(max(started, self.answered_at) + self._timeout - time.monotonic()):
                if time.monotonic() >= max(started, self.answered_at) + self._timeout:
                    self.end(RegistryUnavailableError(f"{self._url} did not answer in time"))
        finally:
            self._waiting.discard(replies)
        if len(replies.values) < len(requests):
            self._break()
            self._check_alive()
        for request, value in zip(requests, replies.values, strict=True):
            if isinstance(value, Exception) and not isinstance(value, expected):
                raise self.translate(value, getattr(request, "path", "the request"))
        return replies.values

    def translate(self, error: Exception, path: str) -> DiscoveryError:
        reason = type(error).__name__
        if isinstance(error, _REFUSED):
            who = "the credentials" if self._url.username else "a client with no credentials"
            return AuthError(f"{self._url} refused {who} access to {path} ({reason})")
        if isinstance(error, exceptions.BadArgumentsError | exceptions.NoChildrenForEphemeralsError):
            return ValidationError(f"{self._url} cannot store {path!r} ({reason})")
        return RegistryUnavailableError(f"{self._url} failed on {path} ({reason})")

    # Watches

    def observe(self, directory: str, observer: Observer) -> None:
        """Report the events of watches on the directory and on its children."""
        with self._lock:
            self._check_alive()
            self._observers.setdefault(directory, set()).add(observer)

    def ignore(self, directory: str, observer: Observer) -> None:
        with self._lock:
            if observers := self._observers.get(directory):
                observers.discard(observer)
                if not observers:
                    del self._observers[directory]

    def watcher(self, event: Any) -> None:
        """The callback of every watch: kazoo keeps each callback until it fires, which may be never."""
        if path := event.path:
            for directory in (path, path.rpartition("/")[0]):
                for observer in tuple(self._observers.get(directory, ())):
                    observer.touch(path)

    # Ending

    def close(self) -> None:
        """End the session too, if the server is there to hear it."""
        self._on_lost = lambda: None
        if self.transport.established and not self.error:
            self._send([CloseInstance]).done.wait(_GOODBYE_SECONDS)
        self.end(ClosedError(f"the link to {self._url} is closed"))
        self.transport.join(_GOODBYE_SECONDS)

    def abandon(self) -> None:
        self.error = ClosedError(f"the link to {self._url} is closed")
        self.transport.release()

    def end(self, error: DiscoveryError) -> None:
        with self._lock:
            first, self.error = not self.error, self.error or error
            observers = set().union(*self._observers.values())
            self._observers.clear()
        self._settled.set()
        for replies in tuple(self._waiting):
            replies.done.set()
        if first:
            self.transport.cut()
            for observer in observers:
                observer.fail(error)
            if self.transport.established:
                self._on_lost()

    def _send(self, requests: Sequence[Any]) -> _Replies:
        replies = _Replies(self, len(requests))
        self._waiting.add(replies)
        for request in requests:
            # kazoo's public calls cannot make a container, and cost more than the request itself.
            self._client._call(request, replies)
        return replies

    def _on_state(self, state: str) -> None:
        if state != KazooState.CONNECTED:
            return self._break()
        self.session = self._client.client_id
        self.transport.established, self.transport.problem = True, None
        # This server may lag behind the last one. Later requests queue behind this.
        self._client._call(Sync("/"), _Replies(self, 1))
        return self._settled.set()

    def _break(self) -> None:
        if self._client.client_state == KeeperState.AUTH_FAILED:
            return self.end(AuthError(f"{self._url} refused the credentials"))
        what = "lost the connection to" if self.transport.established else "cannot connect to"
        reason = self.transport.problem or "no answer"
        return self.end(RegistryUnavailableError(f"{what} {self._url}: {reason}"))

    def _check_alive(self) -> None:
        if self.error:
            raise type(self.error)(*self.error.args)


class Link:
    """Opens a connection when one is needed. It resumes the session, so entries survive a failover."""

    def __init__(
        self, url: RegistryUrl, timeout: float, session_timeout: float, on_lost: Callable[[], None]
    ) -> None:
        self._url = url
        self._connect = functools.partial(Connection, url, timeout, session_timeout, on_lost)
        self._lock = threading.Lock()
        self._current: Connection | None = None
        self._closed = False

    def open(self) -> Connection:
        with self._lock:
            if self._closed:
                raise ClosedError(f"the link to {self._url} is closed")
            connection = self._current
            if not connection or connection.error:
                try:
                    connection = self._current = self._connect(connection.session if connection else None)
                    connection.start()
                except (OSError, RuntimeError) as error:  # no descriptor or thread is to be had
                    if self._current:
                        self._current.abandon()
                    raise RegistryUnavailableError(f"cannot connect to {self._url}: {error}") from None
        connection.wait_until_open()
        return connection

    def close(self) -> None:
        with self._lock:
            self._closed = True
            connection, self._current = self._current, None
        if connection:
            connection.close()

    def abandon(self) -> None:
        self._closed = True
        if self._current:
            self._current.abandon()
