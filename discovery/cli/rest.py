"""The native server's REST API, for the commands that only it can serve."""

import contextlib
import http.client
from typing import Any
from urllib.parse import quote, urlencode

import msgspec

from discovery import RegistryUnavailableError, UnsupportedError, config
from discovery.protocol import DEFAULT_PORT, Problem, authorization
from discovery.url import RegistryUrl

# Generous: a large import is one request.
_ANSWER_SECONDS = 120


def path_of(name: str, instance_id: str | None = None) -> str:
    service = f"/v1/services/{quote(name, safe='')}"
    return service if instance_id is None else f"{service}/instances/{quote(instance_id, safe='')}"


class Rest:
    def __init__(self, url: str | None, namespace: str | None) -> None:
        settings = config.load({"url": url, "namespace": namespace}).settings
        urls = [RegistryUrl.parse(text, settings) for text in settings.url]
        if not (native := [each for each in urls if each.scheme == "native"]):
            raise UnsupportedError(f"this command needs a native:// registry; the url is {urls[0]}")
        self._url, self._timeout = native[0], settings.timeout

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        """Ask each server in turn. Bytes are sent as they are, and anything else as JSON."""
        query = {key: value for key, value in query.items() if value is not None}
        target = f"{self._url.path}{path}?{urlencode({'namespace': self._url.namespace, **query})}"
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        for host, port in self._url.addresses(DEFAULT_PORT):
            try:
                return self._send(host, port, method, target, data)
            except RegistryUnavailableError as error:
                failure = error
        raise failure

    def _send(self, host: str, port: int, method: str, target: str, data: bytes | None) -> Any:
        url = self._url
        connection = (
            http.client.HTTPSConnection(host, port, timeout=self._timeout, context=url.ssl_context())
            if url.tls
            else http.client.HTTPConnection(host, port, timeout=self._timeout)
        )
        try:
            with contextlib.closing(connection):
                connection.request(method, target, data, authorization(url))
                if method == "POST" and data:
                    connection.sock.settimeout(_ANSWER_SECONDS)
                response = connection.getresponse()
                content = response.read()
            if response.status < 300:
                return msgspec.json.decode(content)
            problem = msgspec.json.decode(content, type=Problem)
        except OSError as error:
            raise RegistryUnavailableError(f"cannot reach {url}: {error}") from None
        except (http.client.HTTPException, msgspec.DecodeError):
            raise RegistryUnavailableError(f"what answers at {url} is not a native registry") from None
        raise problem.to_error()
