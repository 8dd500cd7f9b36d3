"""gRPC calls over one TCP connection, which one thread serves.

Not grpcio: a forked child cannot close its sockets, it blocks gevent's hub, and it reconnects unseen,
whereas to Nacos a client is its connection.
"""

import contextlib
import errno
import logging
import os
import selectors
import socket
import ssl
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h2.settings

from discovery.model import join_address

logger = logging.getLogger("discovery")

MAX_MESSAGE_BYTES = 256 * 1024 * 1024
_MAX_CALLS = 64
_WINDOW = 8 * 1024 * 1024
_PREFIX = struct.Struct(">BI")  # compressed?, length


class Call:
    """`result` is the reply, or an `OSError`. A call with `on_message` is a stream in both directions."""

    def __init__(self, method: str, on_message: Callable[[bytes], None] | None = None) -> None:
        self.method = method
        self.on_message = on_message
        self.result: Future[bytes] = Future()
        self.stream_id = 0
        self.unsent = bytearray()
        self.unread = bytearray()
        self.reply: bytes | None = None
        self.headers: dict[Any, Any] = {}


class Channel:
    """No method waits. Callbacks run on the channel's thread.

    `tick` is called at least as often as the seconds that it returns; `on_lost` once, with the cause.
    """

    def __init__(
        self,
        address: tuple[str, int],
        tls: ssl.SSLContext | None,
        tick: Callable[[], float],
        on_lost: Callable[[str], None],
    ) -> None:
        self.heard = time.monotonic()
        """When the server last sent anything."""
        self.local_host = ""
        self._address, self._tls, self._tick, self._on_lost = address, tls, tick, on_lost
        self._lock = threading.Lock()
        self._ended: str | None = None
        self._abandoned = False
        self._outbox: deque[tuple[Call, bytes]] = deque()
        self._waiting: deque[Call] = deque()
        self._calls: dict[int, Call] = {}
        self._sending: dict[int, Call] = {}
        self._output = bytearray()
        self._h2 = h2.connection.H2Connection(
            h2.config.H2Configuration(
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
                validate_inbound_headers=False,
                normalize_inbound_headers=False,
            )
        )
        self._socket: socket.socket | None = None
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="discovery-nacos", daemon=True)

    @property
    def is_open(self) -> bool:
        return not self._ended

    def start(self, deadline: float) -> None:
        self._connect_by = deadline
        self._thread.start()

    def send(self, call: Call, message: bytes) -> Call:
        with self._lock:
            ended = self._ended
            if not ended:
                self._outbox.append((call, message))
        if not ended:
            self.wake()
        elif not call.on_message:
            call.result.set_exception(ConnectionError(ended))
        return call

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._wake.send(b".")

    def close(self, cause: str = "the connection was closed") -> None:
        with self._lock:
            self._ended = self._ended or cause
        self.wake()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def abandon(self) -> None:
        """In a forked child, where under gevent the thread lives on."""
        self._abandoned, self._ended, self._lock = True, "the process forked", threading.Lock()
        self._release()

    def _release(self) -> None:
        for resource in filter(None, (self._socket, self._wake, self._woken)):
            resource.close()
        self._selector.close()

    # The channel's thread

    def _run(self) -> None:
        try:
            self._connect()
            self._serve()
        except (OSError, UnicodeError) as error:
            self.close(getattr(error, "strerror", None) or str(error))
        except h2.exceptions.H2Error:
            self.close("its answer is not gRPC")
        except Exception as error:
            if not self._abandoned:
                logger.exception("the connection to Nacos failed unexpectedly")
            self.close(repr(error))
        if self._abandoned:
            return
        self._release()
        assert self._ended
        self._on_lost(self._ended)
        for call in {*self._calls.values(), *self._waiting, *(call for call, _ in self._outbox)}:
            if not call.result.done():
                call.result.set_exception(ConnectionError(self._ended))

    def _wait(self, events: int, seconds: float) -> int:
        """What the socket is ready for, if anything."""
        assert self._socket
        if self._socket not in self._selector.get_map():
            self._selector.register(self._socket, events)
        self._selector.modify(self._socket, events)
        ready = 0
        for key, mask in self._selector.select(seconds):
            if key.fileobj is self._woken:
                self._woken.recv(4096)
            else:
                ready = mask
        if self._ended:
            raise ConnectionAbortedError
        return ready

    def _wait_until(self, events: int, deadline: float) -> None:
        while not self._wait(events, deadline - time.monotonic()):
            if time.monotonic() >= deadline:
                raise TimeoutError("it did not answer in time")

    def _connect(self) -> None:
        choices = socket.getaddrinfo(*self._address, type=socket.SOCK_STREAM)
        for left, (family, kind, protocol, _, target) in zip(
            range(len(choices), 0, -1), choices, strict=True
        ):
            try:
                self._use(sock := socket.socket(family, kind, protocol))
                if (code := sock.connect_ex(target)) in (errno.EINPROGRESS, errno.EWOULDBLOCK):
                    now = time.monotonic()
                    self._wait_until(selectors.EVENT_WRITE, now + (self._connect_by - now) / left)
                    code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if code:
                    raise OSError(code, os.strerror(code))
                break
            except OSError:
                if left == 1 or self._ended:
                    raise
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.local_host = sock.getsockname()[0]
        if self._tls:
            self._shake_hands(sock, self._tls)

    def _use(self, sock: socket.socket | None) -> None:
        if self._socket:
            with contextlib.suppress(KeyError):
                self._selector.unregister(self._socket)
            if sock:
                self._socket.close()
        self._socket = sock
        if sock:
            sock.setblocking(False)

    def _shake_hands(self, plain: socket.socket, tls: ssl.SSLContext) -> None:
        self._use(None)
        self._use(
            sock := tls.wrap_socket(plain, server_hostname=self._address[0], do_handshake_on_connect=False)
        )
        while True:
            try:
                return sock.do_handshake()
            except ssl.SSLWantReadError:
                self._wait_until(selectors.EVENT_READ, self._connect_by)
            except ssl.SSLWantWriteError:
                self._wait_until(selectors.EVENT_WRITE, self._connect_by)

    def _serve(self) -> None:
        sock = self._socket
        assert sock
        self._h2.initiate_connection()
        self._h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW})
        self._h2.increment_flow_control_window(_WINDOW)
        not_ready = contextlib.suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
        while True:
            seconds = self._tick()
            self._frame()
            if self._output:
                with not_ready:
                    del self._output[: sock.send(self._output)]
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._output else 0)
            if self._wait(events, seconds) & selectors.EVENT_READ:
                with not_ready:
                    # More than a TLS record holds, so that none is left behind where `select` cannot see it.
                    if not (data := sock.recv(256 * 1024)):
                        raise ConnectionError("it closed the connection")
                    self.heard = time.monotonic()
                    for event in self._h2.receive_data(data):
                        self._handle(event)

    def _frame(self) -> None:
        """Turn queued messages into frames, as far as the server's limits allow."""
        while self._outbox:
            call, message = self._outbox.popleft()
            if call.stream_id:
                self._sending[call.stream_id] = call
            elif not call.unsent:
                self._waiting.append(call)
            call.unsent += _PREFIX.pack(0, len(message)) + message
        while self._waiting and len(self._calls) < min(
            _MAX_CALLS, self._h2.remote_settings.max_concurrent_streams
        ):
            self._open(self._waiting.popleft())
        for stream_id, call in list(self._sending.items()):
            while call.unsent and stream_id in self._calls:
                room = min(self._h2.local_flow_control_window(stream_id), self._h2.max_outbound_frame_size)
                if room <= 0:
                    break
                last = len(call.unsent) <= room and not call.on_message
                self._h2.send_data(stream_id, bytes(call.unsent[:room]), end_stream=last)
                del call.unsent[:room]
            else:
                del self._sending[stream_id]
        self._output += self._h2.data_to_send()

    def _open(self, call: Call) -> None:
        call.stream_id = self._h2.get_next_available_stream_id()
        self._calls[call.stream_id] = self._sending[call.stream_id] = call
        headers = [
            (":method", "POST"),
            (":scheme", "https" if self._tls else "http"),
            (":path", call.method),
            (":authority", join_address(*self._address)),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
        ]
        self._h2.send_headers(call.stream_id, headers)

    def _handle(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.ConnectionTerminated):
            raise ConnectionError("it closed the connection")
        call = self._calls.get(getattr(event, "stream_id", 0))
        if isinstance(event, h2.events.DataReceived):
            self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            if call:
                self._read(call, event.data)
        elif call and isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
            call.headers.update(event.headers)
        elif call and isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
            del self._calls[call.stream_id]
            if call.reply is not None:
                call.result.set_result(call.reply)
            else:
                cause = call.headers.get(b"grpc-message", b"it ended the call").decode(errors="replace")
                call.result.set_exception(ConnectionError(cause[:300]))

    def _read(self, call: Call, data: bytes) -> None:
        call.unread += data
        while len(call.unread) >= _PREFIX.size:
            compressed, length = _PREFIX.unpack_from(call.unread)
            if compressed or length > MAX_MESSAGE_BYTES:
                raise ConnectionError(f"its answer is not gRPC, or is over {MAX_MESSAGE_BYTES} bytes")
            if len(call.unread) < (end := _PREFIX.size + length):
                return
            message = bytes(call.unread[_PREFIX.size : end])
            del call.unread[:end]
            if call.on_message:
                call.on_message(message)
            else:
                call.reply = message
