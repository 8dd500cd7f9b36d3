"""One connection to one Nacos server. To Nacos it is the client: entries and subscriptions end with it."""

import contextlib
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple, TypeVar

import msgspec

from discovery.errors import (
    AuthError,
    DiscoveryError,
    RegistryUnavailableError,
    UnsupportedError,
    ValidationError,
)
from discovery.nacos import messages as m
from discovery.nacos.payload import STREAM_METHOD, UNARY_METHOD, Envelope, pack, unpack

from .channel import Call, Channel

R = TypeVar("R", bound=m.Response)

IDLE_SECONDS = 5.0
"""After this much silence, the server is asked whether it is there."""

_ERRORS: dict[int, type[DiscoveryError]] = {
    m.Code.NO_HANDLER: UnsupportedError,
    m.Code.BAD_PARAMETER: ValidationError,
    401: AuthError,
    m.Code.DENIED: AuthError,
    m.Code.UNPARSABLE: ValidationError,
}


class Reply(NamedTuple):
    name: str
    body: bytes
    code: int
    """0, or Nacos' code for what went wrong."""
    message: str
    server: str

    def read(self, shape: type[R]) -> R:
        """The response, if it is a success."""
        if self.code:
            kind = _ERRORS.get(self.code, RegistryUnavailableError)
            refused = "the credentials" if kind is AuthError else "the request"
            raise kind(f"{self.server} refused {refused}: {self.code} {self.message:.300}")
        try:
            return msgspec.json.decode(self.body, type=shape)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise RegistryUnavailableError(f"{self.server} sent a bad {self.name:.80}: {error}") from None


class Link:
    """A link that has failed is `retired`: it takes no new work, yet stays open while it can, so that
    the entries which it holds are listed until its successor holds them."""

    def __init__(self, server: str, address: tuple[str, int], tls: ssl.SSLContext | None, timeout: float):
        self.retired: RegistryUnavailableError | None = None
        self.successor_host: str | None = None
        """Where the server asked us to go."""
        self.abilities: dict[str, bool] = {}
        self.on_push: Callable[[Envelope], m.Response | None] = lambda envelope: None
        self.on_retired: Callable[[RegistryUnavailableError], None] = lambda error: None
        self.channel = Channel(address, tls, self._tick, self.retire)
        self._server, self._timeout = server, timeout
        self._lock = threading.Lock()
        self._stream = Call(STREAM_METHOD, self._on_message)
        self._acknowledged: Future[bytes] = Future()
        self._ready = False
        self._probed = 0.0
        self._close_at = float("inf")

    def open(self, labels: dict[str, str | None], tenant: str, deadline: float) -> None:
        self.channel.start(deadline)
        check = self.reply(self.send(m.ServerCheckRequest()), deadline).read(m.ServerCheckResponse)
        setup = m.ConnectionSetupRequest(
            # Nacos picks the features that it uses by this version.
            client_version="Nacos-Python-Client:v2.3.0",
            tenant=tenant,
            labels={"source": "sdk", "AppName": "discovery-commons", **labels},
            ability_table={},
        )
        self._stream.result.add_done_callback(lambda ended: self.close(str(ended.exception())))
        self.channel.send(self._stream, pack(setup, client_ip=self.channel.local_host))
        if check.support_ability_negotiation:
            wait([self._acknowledged, self._stream.result], deadline - time.monotonic(), FIRST_COMPLETED)
        # A server before 2.3 does not say when it has taken the stream; until then it does not know us.
        while not self._acknowledged.done():
            reply = self.reply(self.send(m.HealthCheckRequest()), deadline)
            if reply.code != m.Code.UNREGISTERED:
                reply.read(m.HealthCheckResponse)
                break
            time.sleep(0.01)
        self._ready = True

    def send(self, request: m.Request, token: str | None = None) -> Future[bytes]:
        return self.channel.send(Call(UNARY_METHOD), pack(request, token, self.channel.local_host)).result

    def reply(self, pending: Future[bytes], deadline: float) -> Reply:
        """Wait for what `send` began. A request that gets no answer may yet land, so it retires the link."""
        try:
            envelope = unpack(pending.result(max(0, deadline - time.monotonic())))
            status = msgspec.json.decode(envelope.body, type=m.Response)
        except (OSError, msgspec.MsgspecError, UnicodeError) as error:
            cause = str(error) or "it did not answer in time"
            self.retire(cause)
            raise self._unavailable(cause) from None
        code = 0 if status.result_code == m.Code.OK else status.error_code or m.Code.FAILED
        if (
            self._ready
            and envelope.type == "ErrorResponse"
            and code in (m.Code.STARTING, m.Code.UNREGISTERED)
        ):
            self.retire(status.message or "it does not know this connection")
        return Reply(envelope.type, envelope.body, code, status.message or "", self._server)

    def retire(self, cause: str) -> None:
        with self._lock:
            if self.retired:
                return
            self.retired = self._unavailable(cause)
        self.on_retired(self.retired)

    def close(self, cause: str = "the connection was closed") -> None:
        self.channel.close(cause)

    def close_after(self, seconds: float) -> None:
        self._close_at = min(self._close_at, time.monotonic() + seconds)
        self.channel.wake()

    def _unavailable(self, cause: str) -> RegistryUnavailableError:
        return RegistryUnavailableError(f"cannot reach {self._server}: {cause}")

    # On the channel's thread

    def _tick(self) -> float:
        now, heard = time.monotonic(), self.channel.heard
        if now >= self._close_at:
            self.close()
        if self.retired or not self._ready:
            return min(IDLE_SECONDS, self._close_at - now)
        if self._probed > heard:
            if now >= self._probed + self._timeout:
                self.retire("it did not answer in time")
            return self._probed + self._timeout - now
        if now < heard + IDLE_SECONDS:
            return heard + IDLE_SECONDS - now
        self._probed = now
        self.send(m.HealthCheckRequest()).add_done_callback(self._on_probe)
        return self._timeout

    def _on_probe(self, answered: Future[bytes]) -> None:
        with contextlib.suppress(DiscoveryError):  # `reply` has retired the link
            self.reply(answered, 0)

    def _on_message(self, data: bytes) -> None:
        try:
            envelope = unpack(data)
            request_id = msgspec.json.decode(envelope.body, type=m.Request).request_id
            response = self._answer(envelope)
        except (msgspec.MsgspecError, UnicodeError) as error:
            return self.retire(f"it pushed a bad message: {error}")
        if response:
            response.request_id = request_id
            self.channel.send(self._stream, pack(response))
        return None

    def _answer(self, envelope: Envelope) -> m.Response | None:
        match envelope.type:
            case "SetupAckRequest" if not self._acknowledged.done():
                self.abilities = (
                    msgspec.json.decode(envelope.body, type=m.SetupAckRequest).ability_table or {}
                )
                self._acknowledged.set_result(envelope.body)
                return None
            case "ClientDetectionRequest":
                return m.ClientDetectionResponse()
            case "ConnectResetRequest":
                self.successor_host = msgspec.json.decode(envelope.body, type=m.ConnectResetRequest).server_ip
                self.retire("it asked its clients to move")
                return m.ConnectResetResponse()
        return self.on_push(envelope)
