"""The handler through which kazoo gets its thread and sockets.

kazoo's own takes three threads, makes a dozen system calls for each request, blocks callers when the server
stops reading, and cannot be interrupted. This one buffers both ways, and can be cut from any thread.
"""

import contextlib
import os
import selectors
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from discovery.scheduler import park_if_forked

_BUFFER_BYTES = 128 * 1024


class _Bell:
    """Stands for both ends of the socket pair on which kazoo counts its queued requests."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self.listening = False
        self._rings: deque[bytes] = deque()

    def send(self, ring: bytes) -> None:
        self._rings.append(ring)
        if self.listening:
            self.listening = False
            with contextlib.suppress(OSError):
                self._writer.send(ring)

    def recv(self, size: int) -> bytes:
        return self._rings.popleft() if self._rings else b""

    def pending(self) -> int:
        return len(self._rings)

    def close(self) -> None:
        self.reader.close()
        self._writer.close()


class _Stream:
    """A socket with buffers, so that one system call carries many requests or replies."""

    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self.socket = sock
        self._timeout = timeout
        self._received = bytearray()
        self._unsent = bytearray()

    def send(self, data: memoryview) -> int:
        self._unsent += data
        if len(self._unsent) > _BUFFER_BYTES:
            self.flush()
        return len(data)

    def flush(self) -> None:
        if self._unsent:
            unsent, self._unsent = self._unsent, bytearray()
            self.socket.settimeout(self._timeout)
            self.socket.sendall(unsent)
            self.socket.setblocking(False)

    def fill(self) -> None:
        with contextlib.suppress(BlockingIOError, ssl.SSLWantReadError):
            if not (data := self.socket.recv(_BUFFER_BYTES)):
                raise ConnectionResetError("the server closed the connection")
            self._received += data

    def recv(self, size: int) -> bytearray:
        data = self._received[:size]
        del self._received[:size]
        return data

    def pending(self) -> int:
        return len(self._received)

    def setblocking(self, blocking: bool) -> None:
        self.socket.setblocking(blocking)

    def close(self) -> None:
        self.socket.close()


class Transport:
    """Serves one kazoo client. Callbacks run on the connection's thread, so they must not wait."""

    timeout_exception = TimeoutError
    sleep_func = staticmethod(time.sleep)

    def __init__(
        self, tls: ssl.SSLContext | None, timeout: float, host_count: int, on_exit: Callable[[], None]
    ) -> None:
        self.established = False
        self.problem: Exception | None = None
        """What last went wrong. kazoo only logs it."""
        self._tls, self._timeout, self._host_count, self._on_exit = tls, timeout, host_count, on_exit
        self._attempts = 0
        self._is_cut = False
        self._bell = _Bell()
        self._stream: _Stream | None = None
        self._thread: threading.Thread | None = None

    def cut(self) -> None:
        """Drop the connection and make no other. The server keeps the session until it times out."""
        self._is_cut = True
        self._bell.send(b"\0")
        if stream := self._stream:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(stream.socket, socket.SHUT_RDWR)  # beneath TLS, which is in use

    def join(self, timeout: float) -> None:
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout)

    def release(self) -> None:
        """Close this process's descriptors, sending nothing."""
        self._is_cut = True
        stream, self._stream = self._stream, None
        self._bell.close()
        if stream:
            stream.close()

    @property
    def _patience(self) -> float:
        """A silent host leaves time to try the others. Each round is more patient than the last."""
        rounds = (self._attempts - 1) // self._host_count + 1
        return rounds * self._timeout / (self._host_count + 2)

    # What kazoo calls

    def start(self) -> None:
        """There are no worker threads."""

    stop = start

    def event_object(self) -> threading.Event:
        return threading.Event()

    def dispatch_callback(self, callback: Any) -> None:
        callback.func(*callback.args)

    def spawn(self, loop: Callable[[], None]) -> threading.Thread:
        pid = os.getpid()

        def run() -> None:
            try:
                loop()
            except Exception as error:  # what answered does not speak ZooKeeper's protocol
                self.problem = error
            finally:
                self._on_exit()
                self.release()
            park_if_forked(pid)

        self._thread = threading.Thread(target=run, name="discovery-zookeeper", daemon=True)
        self._thread.start()
        return self._thread

    def create_socket_pair(self) -> tuple[_Bell, _Bell]:
        return self._bell, self._bell

    def create_connection(self, address: tuple[str, int], hostname: str, **_: object) -> _Stream:
        self._attempts += 1
        sock = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        stream = self._stream = _Stream(sock, self._timeout)
        try:
            self._check_not_cut()
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.settimeout(self._patience)
            sock.connect(address)
            if self._tls:
                stream.socket = self._tls.wrap_socket(
                    sock, server_hostname=hostname, do_handshake_on_connect=False
                )
                self._check_not_cut()
                stream.socket.do_handshake()
        except OSError as error:
            self.problem = error
            stream.close()
            raise
        return stream

    def select(
        self, readers: list[Any], writers: list[Any], _: object, timeout: float
    ) -> tuple[list[Any], list[Any], list[Any]]:
        self._check_not_cut()
        if (ready := [reader for reader in readers if reader.pending()]) or writers:
            return ready, writers, []
        try:
            return self._wait(readers, timeout if self.established else self._patience), [], []
        except OSError as error:
            self.problem = error
            raise

    def _wait(self, readers: list[Any], timeout: float) -> list[Any]:
        stream, deadline = readers[0], time.monotonic() + timeout
        stream.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(stream.socket, selectors.EVENT_READ, stream.fill)
            selector.register(self._bell.reader, selectors.EVENT_READ, lambda: self._bell.reader.recv(4096))
            while True:
                self._bell.listening = True
                self._check_not_cut()
                ready = [reader for reader in readers if reader.pending()]
                if ready or (remaining := deadline - time.monotonic()) <= 0:
                    self._bell.listening = False
                    return ready
                for key, _ in selector.select(remaining):
                    self._check_not_cut()  # under gevent, a forked child wakes up here
                    key.data()

    def _check_not_cut(self) -> None:
        if self._is_cut:
            raise ConnectionAbortedError("the connection was closed")
