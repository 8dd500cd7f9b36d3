"""One native client's connection, after the handshake: frames in, requests run in order, replies out.

Requests run straight from the socket's callback. Only one that must wait for the store gets a task.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Coroutine
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import msgspec
from websockets.frames import DATA_OPCODES
from websockets.protocol import Protocol, Side, State

from discovery import protocol
from discovery.errors import DiscoveryError
from discovery.protocol import MAX_BUNDLE, MAX_BUNDLE_BYTES, MAX_MESSAGE_BYTES, LimitError, Problem, Reply
from discovery.server.access import Caller
from discovery.server.doors.link import BUFFER_BYTES, Link
from discovery.server.doors.push import frame
from discovery.server.state import Holder, ServiceKey, json_list

if TYPE_CHECKING:
    from discovery.server.doors.websocket import WebSocketDoor

logger = logging.getLogger("discovery.server")

_MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)

_encode = msgspec.json.Encoder().encode
_decode_one = msgspec.json.Decoder(protocol.AnyRequest).decode
_decode_bundle = msgspec.json.Decoder(list[protocol.AnyRequest]).decode


class Connection:
    def __init__(
        self,
        door: "WebSocketDoor",
        link: Link,
        identity: object,
        caller: Caller,
        namespace: str,
        holder: Holder,
    ) -> None:
        self.link, self.identity, self.caller, self.namespace, self.holder = (
            link,
            identity,
            caller,
            namespace,
            holder,
        )
        self.behind: set[ServiceKey] = set()
        """Subscriptions whose pushes were skipped while the link was full."""
        self._door = door
        self._new = True
        self._frames = Protocol(Side.SERVER, max_size=MAX_MESSAGE_BYTES)
        self._message = bytearray()
        self._requests: deque[Any] = deque()
        self._replies: list[bytes] = []
        self._reply_bytes = 0
        self._waiting: asyncio.Task[None] | None = None

    def on_data(self, data: bytes) -> None:
        self._frames.receive_data(data)
        for event in self._frames.events_received():
            if event.opcode in DATA_OPCODES:  # type: ignore[union-attr]
                self._message += event.data  # type: ignore[union-attr]
                if event.fin:  # type: ignore[union-attr]
                    self._requests += _parse(self._message)
                    self._message = bytearray()
        if self._new and self._requests:
            self._new = False
            self._door.take_over(self)
        self._work()
        self._send_control_frames()

    def on_room(self) -> None:
        while self.behind:
            self._door.pusher.join(self, self.behind.pop())
        self._work()

    def on_closed(self) -> None:
        self._door.forget(self)

    def ping(self) -> None:
        if self._frames.state is State.OPEN:
            self._frames.send_ping(b"")
            self._send_control_frames()

    def close(self, code: int, reason: str) -> None:
        self._frames.fail(code, reason)
        self._send_control_frames()

    def send_replies(self) -> None:
        if (replies := self._replies) and not self.behind:
            self._replies, self._reply_bytes = [], 0
            self.link.write(frame(replies[0] if len(replies) == 1 else json_list(replies)))
            if self._requests:
                asyncio.get_running_loop().call_soon(self._work)

    def _send_control_frames(self) -> None:
        for data in self._frames.data_to_send():
            if not data:
                self.link.close()
            elif not self.link.full:  # or pings from a client that never reads would pile up pongs
                self.link.write(data)

    def _work(self) -> None:
        door, link, requests = self._door, self.link, self._requests
        while requests and not (
            self._waiting or link.full or link.closed or self._reply_bytes > BUFFER_BYTES
        ):
            request = requests.popleft()
            door.requests += 1
            try:
                outcome = door.handlers[type(request)](self, request)
            except Exception as error:
                outcome = _failure(request, error)
            if type(outcome) is CoroutineType:
                self._waiting = asyncio.create_task(self._wait(request, outcome))
            else:
                self._replies.append(reply := _encode(outcome or Reply(request.id)))
                self._reply_bytes += len(reply)
        if self._replies:
            door.pusher.reply(self)
        link.set_reading(not requests)  # a client that does not read its replies is not read from either

    async def _wait(self, request: protocol.Request, work: Coroutine[Any, Any, None]) -> None:
        reply = Reply(request.id)
        try:
            await work
        except Exception as error:
            reply = _failure(request, error)
        self._replies.append(_encode(reply))
        self._waiting = None
        self._work()


def _failure(request: protocol.Request, error: Exception) -> Reply:
    if not isinstance(error, DiscoveryError):
        logger.exception("a %s request failed", type(request).__name__)
        error = DiscoveryError("the server failed; see its log")
    return Reply(request.id, Problem.of(error))


class _Identified(msgspec.Struct):
    id: int


def _parse(text: bytearray) -> list[Any]:
    """The message's requests, with a ready reply in place of each that is malformed."""
    if text[:64].lstrip()[:1] != b"[":
        return [_parse_one(text)]
    try:
        if len(text) > MAX_BUNDLE_BYTES:
            raise LimitError(f"an array of requests has at most {MAX_BUNDLE_BYTES} bytes")
        requests: list[Any]
        try:
            requests = _decode_bundle(text)
        except msgspec.ValidationError:
            requests = msgspec.json.decode(text, type=list[msgspec.Raw])
        if len(requests) > MAX_BUNDLE:
            raise LimitError(f"an array has at most {MAX_BUNDLE} requests")
    except LimitError as error:
        return [Reply(None, Problem.of(error))]
    except _MALFORMED as error:
        return [_refusal(None, error)]
    return list(map(_parse_one, requests)) if requests and type(requests[0]) is msgspec.Raw else requests


def _parse_one(text: bytearray | msgspec.Raw) -> Any:
    try:
        return _decode_one(text)
    except _MALFORMED as error:
        with contextlib.suppress(*_MALFORMED):
            return _refusal(msgspec.json.decode(text, type=_Identified).id, error)
        return _refusal(None, error)


def _refusal(request_id: int | None, error: Exception) -> Reply:
    return Reply(request_id, Problem("invalid", str(error)[:1000]))
