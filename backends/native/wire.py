"""One WebSocket, which one thread reads and any thread writes.

The socket never blocks, and each use of it holds a lock: OpenSSL cannot read and write at once.
"""

import contextlib
import select
import socket
import ssl
import threading
import time
from collections import deque

import msgspec
from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES, Frame
from websockets.http11 import Response
from websockets.protocol import State
from websockets.uri import WebSocketURI

from discovery.protocol import CLOSE_MOVE, MAX_BUNDLE, MAX_BUNDLE_BYTES, Problem

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_CHUNK = 64 * 1024  # a larger buffer would be mapped and unmapped for each read


class Wire:
    """Methods raise `OSError` when the link is lost, and `open` a `DiscoveryError` if it is refused."""

    def __init__(self, outbox: deque[bytes]) -> None:
        self._outbox = outbox
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._interrupted = False
        self._unsent = bytearray()
        self._fragments: list[bytes] = []
        self._early: list[Frame] = []

    def open(
        self, uri: WebSocketURI, headers: dict[str, str], context: ssl.SSLContext | None, timeout: float
    ) -> None:
        deadline = time.monotonic() + timeout
        link = self._connect(uri, timeout)
        if context:
            link = self._adopt(
                context.wrap_socket(link, server_hostname=uri.host, do_handshake_on_connect=False)
            )
            link.do_handshake()  # type: ignore[attr-defined]
        self._protocol = protocol = ClientProtocol(uri, max_size=None)
        protocol.debug = False  # it would log the token
        request = protocol.connect()
        request.headers.update(headers)
        protocol.send_request(request)
        link.sendall(b"".join(protocol.data_to_send()))
        while not (events := protocol.events_received()) and not protocol.handshake_exc:
            link.settimeout(max(0.001, deadline - time.monotonic()))
            if not (data := link.recv(_CHUNK)):
                wanted = "a client certificate (cert_file)" if context else "TLS"
                raise ConnectionError(
                    f"the connection was closed before the server answered; is {wanted} expected?"
                )
            protocol.receive_data(data)
        if protocol.handshake_exc:
            if events and isinstance(response := events[0], Response):
                with contextlib.suppress(msgspec.DecodeError):
                    raise msgspec.json.decode(response.body or b"", type=Problem).to_error()
            raise ConnectionError(f"what answers is not a native registry ({protocol.handshake_exc})")
        self._early = [event for event in events if isinstance(event, Frame)]
        link.setblocking(False)

    def _connect(self, uri: WebSocketURI, timeout: float) -> socket.socket:
        # Not `create_connection`, whose socket `interrupt` could not reach while it waits.
        *others, last = socket.getaddrinfo(uri.host, uri.port, type=socket.SOCK_STREAM)

        def attempt(
            family: int, kind: int, protocol: int, _name: str, address: tuple[object, ...]
        ) -> socket.socket:
            link = self._adopt(socket.socket(family, kind, protocol))
            link.settimeout(timeout)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.connect(address)
            return link

        for candidate in others:
            with contextlib.suppress(OSError):
                return attempt(*candidate)
        return attempt(*last)

    def _adopt(self, link: socket.socket) -> socket.socket:
        self.close()
        self._socket = link
        if self._interrupted:
            raise ConnectionAbortedError("the client was closed")
        return link

    def receive(self, timeout: float) -> list[bytes] | None:
        """The messages that the next read completes, or None if the server stays silent."""
        assert self._socket
        frames, self._early = self._early, []
        if not frames:
            if not self._wait(timeout, read=True, write=bool(self._unsent)):
                return None
            with self._lock:
                # A read that is larger than a TLS record leaves nothing behind in OpenSSL.
                with contextlib.suppress(*_WOULD_BLOCK):
                    if not (data := self._socket.recv(_CHUNK)):
                        raise ConnectionResetError("the server closed the connection")
                    self._protocol.receive_data(data)
                frames = self._protocol.events_received()  # type: ignore[assignment]
                self._unsent += b"".join(self._protocol.data_to_send())
        if self._unsent or self._outbox:
            self.flush()
        messages = []
        for frame in frames:
            if frame.opcode in DATA_OPCODES:
                self._fragments.append(frame.data)  # type: ignore[arg-type]
                if frame.fin:
                    messages.append(b"".join(self._fragments))
                    self._fragments.clear()
        return messages

    def check_open(self) -> None:
        if self._protocol.state is not State.OPEN:
            close = self._protocol.close_rcvd
            if close and close.code == CLOSE_MOVE:
                raise ConnectionResetError("the server is shutting down")
            raise ConnectionResetError(f"the connection was closed: {close or self._protocol.parser_exc}")

    def ping(self) -> None:
        with self._lock:
            self.check_open()
            self._protocol.send_ping(b"")
            self._unsent += b"".join(self._protocol.data_to_send())
        self.flush()

    def flush(self, deadline: float = 0.0) -> None:
        """Send the outbox, waiting for room until `deadline`. The reading thread sends what is left."""
        # Whoever holds the lock looks at the outbox again after releasing it, so callers share writes.
        while self._lock.acquire(blocking=False):
            try:
                self._write()
            finally:
                self._lock.release()
            if self._unsent:
                if (left := deadline - time.monotonic()) <= 0:
                    return
                self._wait(left, read=False, write=True)
            elif not self._outbox:
                return

    def _write(self) -> None:
        assert self._socket
        if self._outbox and not self._unsent:
            self.check_open()
            self._protocol.send_text(self._bundle())
            self._unsent += b"".join(self._protocol.data_to_send())
        with contextlib.suppress(*_WOULD_BLOCK):
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent[:_CHUNK])]

    def _bundle(self) -> bytes:
        outbox = self._outbox
        bundle = [outbox.popleft()]
        room = MAX_BUNDLE_BYTES - MAX_BUNDLE - 2 - len(bundle[0])
        while outbox and len(bundle) < MAX_BUNDLE and (room := room - len(outbox[0])) >= 0:
            bundle.append(outbox.popleft())
        return bundle[0] if len(bundle) == 1 else b"[%b]" % b",".join(bundle)

    def _wait(self, timeout: float, *, read: bool, write: bool) -> bool:
        link = self._socket
        if not link or (descriptor := link.fileno()) < 0:
            raise ConnectionAbortedError("the connection is closed")
        if not hasattr(select, "poll"):  # Windows; elsewhere `select` fails on high descriptors
            return any(select.select([link] * read, [link] * write, [], timeout))
        poll = select.poll()
        poll.register(descriptor, select.POLLIN * read | select.POLLOUT * write)
        return bool(poll.poll(timeout * 1000))

    def interrupt(self) -> None:
        """From any thread: end whatever waits on the socket."""
        self._interrupted = True
        if link := self._socket:
            # Below TLS, whose own `shutdown` would let a later write go out in the clear.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(link, socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            self.abandon()

    def abandon(self) -> None:
        """Close this process's descriptor, and send nothing."""
        if self._socket:
            self._socket.close()
