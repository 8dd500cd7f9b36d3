"""gRPC calls to one endpoint, through libcurl on the event loop.

grpcio would hand each message from thread to thread, and so delay every change by half a millisecond.
"""

import asyncio
import io
import ssl
import struct
from collections.abc import Callable
from typing import Any, cast
from urllib.parse import unquote

import pycurl

from discovery.url import RegistryUrl

OnReply = Callable[[bytes], None]

_PREFIX = struct.Struct("!xI")  # whether the message is compressed, which is never asked for, and its length
_HEADERS = ("content-type: application/grpc", "te: trailers")


class CallError(Exception):
    """What the server or the network said."""


class Channel:
    def __init__(self, endpoint: str, url: RegistryUrl) -> None:
        """`url` gives the TLS settings. Its files are read for each connection."""
        self.metadata: tuple[str, ...] = ()
        """Sent with each call, as `name: value`."""
        self._origin = f"{'https' if url.tls else 'http'}://{endpoint}"
        self._options = _options(url)
        self._multi = pycurl.AsyncCurlMulti()
        self._idle: dict[str, _Caller] = {}

    async def call(self, method: str, request: bytes, on_reply: OnReply, timeout: float = 0.0) -> None:
        """Send one message, and pass on each reply as it arrives. What `on_reply` raises ends the call."""
        if self._multi.closed:
            raise CallError("not connected")
        caller = self._idle.pop(method, None) or _Caller(self._origin + method, self._options)
        caller.begin(request, on_reply, self.metadata, timeout)
        try:
            await self._multi.add_handle(caller.curl)
        except pycurl.error as error:
            raise caller.failure or CallError(_explain(error)) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise CallError("the connection was closed") from None
        caller.check_status()
        self._idle[method] = caller

    async def close(self) -> None:
        await self._multi.aclose()


class _Caller:
    """A libcurl handle, which makes one method's calls in turn."""

    def __init__(self, url: str, options: dict[int, Any]) -> None:
        self.curl = curl = pycurl.Curl()
        self.failure: Exception | None = None
        self._headers: list[bytes] = []
        self._received = bytearray()
        for option, value in options.items():
            curl.setopt(option, value)
        curl.setopt(pycurl.URL, url)
        curl.setopt(pycurl.HEADERFUNCTION, self._headers.append)
        curl.setopt(pycurl.WRITEFUNCTION, self._receive)

    def begin(self, request: bytes, on_reply: OnReply, metadata: tuple[str, ...], timeout: float) -> None:
        self._on_reply, curl, body = on_reply, self.curl, _PREFIX.pack(len(request)) + request
        self._headers.clear()
        # When a connection dies, libcurl sends the request again on a new one, unless it cannot rewind it.
        curl.setopt(pycurl.READFUNCTION, io.BytesIO(body).read)
        curl.setopt(pycurl.POSTFIELDSIZE, len(body))
        curl.setopt(pycurl.HTTPHEADER, _HEADERS + metadata)
        curl.setopt(pycurl.TIMEOUT_MS, int(timeout * 1000))

    def check_status(self) -> None:
        if b"grpc-status: 0\r\n" not in self._headers:
            headers = dict(line.decode("latin-1").strip().partition(": ")[::2] for line in self._headers)
            raise CallError(unquote(headers.get("grpc-message", "")) or "its answer is not gRPC")

    def _receive(self, data: bytes) -> int:
        received = self._received
        received += data
        try:
            while len(received) >= _PREFIX.size:
                if len(received) < (end := _PREFIX.size + _PREFIX.unpack_from(received)[0]):
                    break
                message = bytes(received[_PREFIX.size : end])
                del received[:end]
                self._on_reply(message)
        except Exception as error:
            self.failure = error
            return 0
        return len(data)


def _options(url: RegistryUrl) -> dict[int, Any]:
    options: dict[int, Any] = {
        pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_2_PRIOR_KNOWLEDGE,
        pycurl.PIPEWAIT: True,  # calls share one connection
        pycurl.POST: True,
        pycurl.PROXY: "",
    }
    if url.tls:
        system = ssl.get_default_verify_paths()
        options[pycurl.CAINFO] = url.ca_file or system.cafile
        options[pycurl.CAPATH] = None if url.ca_file else system.capath
        if url.cert_file:
            options |= {pycurl.SSLCERT: url.cert_file, pycurl.SSLKEY: url.key_file or url.cert_file}
    return options


def _explain(error: pycurl.error) -> str:
    code, detail = cast("tuple[int, str]", error.args)  # as every failed transfer gives them
    if code in (pycurl.E_SEND_FAIL_REWIND, pycurl.E_HTTP2):
        return "the connection was lost"
    return detail or pycurl.easy_strerror(code)
