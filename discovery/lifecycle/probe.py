"""The health of a program that has no hook, as seen from outside."""

import http.client
import logging
import ssl
import time

from discovery.lifecycle.ports import connects
from discovery.settings import Settings

logger = logging.getLogger("discovery")

MISSES = 3
"""Silence fails a program only this many times in a row: it may be busy, or between two workers."""
SILENT_SECONDS = 8.0
"""A program that has never answered may still be loading. After this long, it may not speak HTTP."""


class Probe:
    """Asks for the health path. Unless `strict`, a program with no such page or no HTTP need only listen."""

    def __init__(self, settings: Settings, address: tuple[str, int], *, strict: bool) -> None:
        self._settings = settings
        self._address = address
        self._strict = strict
        self._started = time.monotonic()
        self._speaks_http = strict
        self._strange_answers = 0
        self._misses = 0
        self._healthy: bool | None = None

    def __call__(self) -> bool:
        verdict, detail = self._ask()
        self._misses = self._misses + 1 if verdict is None else 0
        if verdict is None and self._misses < MISSES:
            return bool(self._healthy)
        if not verdict and self._healthy is not False:
            logger.warning("the health check fails: %s", detail)
        elif verdict and self._healthy is False:
            logger.info("the health check passes")
        self._healthy = bool(verdict)
        return self._healthy

    def _ask(self) -> tuple[bool | None, str]:
        """None stands for no answer."""
        path = self._settings.health_path
        if not path or (self._strange_answers >= MISSES and not self._speaks_http):
            return connects(self._address, self._settings.health_timeout) or None, "the port is closed"
        try:
            status = self._get(path)
        except ConnectionRefusedError:
            return None, "the port is closed"
        except TimeoutError:
            mute = not self._speaks_http and time.monotonic() > self._started + SILENT_SECONDS
            return mute or None, f"GET {path} took over {self._settings.health_timeout:g} s"
        except (OSError, http.client.HTTPException) as error:
            self._strange_answers += 1
            return None, f"GET {path} failed: {error!r:.200}"
        self._speaks_http = True
        healthy = status < 400 or (not self._strict and (status < 500 or status == 501))
        return healthy, f"GET {path} gave {status}"

    def _get(self, path: str) -> int:
        timeout = self._settings.health_timeout
        connection = http.client.HTTPConnection(*self._address, timeout=timeout)
        if self._settings.secure:
            # This is our own child, at an address that its certificate has no reason to name.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(*self._address, timeout=timeout, context=context)
        try:
            connection.request("GET", path, headers={"User-Agent": "discovery-run", "Connection": "close"})
            with connection.getresponse() as response:
                response.read(65536)
                return response.status
        finally:
            connection.close()
