"""One connection to one of the servers, from opening to loss: requests, their replies, and pushes."""

import contextlib
import copy
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from discovery import protocol
from discovery.backend import Cancel, Sink
from discovery.errors import DiscoveryError, RegistryUnavailableError
from discovery.model import EVERY_SERVICE
from discovery.protocol import Health, Instances, Reply
from discovery.scheduler import jitter, park_if_forked

from .servers import Servers
from .wire import Wire

logger = logging.getLogger("discovery")

# Silence is counted in ticks, so that a pause of this process is not taken for the server's.
TICK_SECONDS = 0.5
PING_TICKS = 7
DEAD_TICKS = 13
SEARCH_SECONDS = 1.0

_decode = msgspec.json.Decoder(protocol.AnyMessage | list[protocol.AnyMessage]).decode
_encode = msgspec.json.Encoder().encode


class Link:
    def __init__(self, servers: Servers, next_id: Callable[[], int], on_lost: Callable[[], None]) -> None:
        self.error: DiscoveryError | None = None
        """Why the link ended. A link is not used again."""
        self._servers, self._next_id, self._on_lost = servers, next_id, on_lost
        self._outbox: deque[bytes] = deque()
        self._wire = Wire(self._outbox)
        self._pid = os.getpid()
        self._open = False
        self._stale = False
        self._search: threading.Thread | None = None
        self._probe = Wire(deque())
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._waiting: dict[int, Callable[[Reply | DiscoveryError], None]] = {}
        self._sinks: dict[str, tuple[Sink[Any], ...]] = {}
        self._thread = threading.Thread(target=self._run, name="discovery-native", daemon=True)
        self._thread.start()

    def call(self, request_id: int, request: bytes) -> Reply:
        """Send an encoded request and wait for its reply."""
        deadline = time.monotonic() + self._servers.timeout
        outcome: list[Reply | DiscoveryError] = []
        done = threading.Lock()
        done.acquire()

        def finish(result: Reply | DiscoveryError) -> None:
            outcome.append(result)
            done.release()

        with self._lock:
            self._check()
            self._waiting[request_id] = finish
            self._outbox.append(request)
        self._flush(deadline)
        if not done.acquire(timeout=max(0, deadline - time.monotonic())):
            self._waiting.pop(request_id, None)
            raise RegistryUnavailableError(f"{self._servers.url} did not answer in time")
        if isinstance(outcome[0], DiscoveryError):
            raise copy.copy(outcome[0])
        return outcome[0]

    def watch(self, service: str, sink: Sink[Any]) -> Cancel:
        def answered(result: Reply | DiscoveryError) -> None:
            if isinstance(result, DiscoveryError) and result is not self.error:
                cancel()
                sink.fail(result)

        def cancel() -> None:
            with self._lock:
                if sink not in (sinks := self._sinks.get(service, ())):
                    return
                self._sinks[service] = tuple(other for other in sinks if other is not sink)
                if not self._sinks[service]:
                    del self._sinks[service]
                    self._outbox.append(_encode(protocol.Unsubscribe(self._next_id(), service)))
            self._flush()

        request = protocol.Subscribe(self._next_id(), service)
        with self._lock:
            self._check()
            self._outbox.append(_encode(request))
            self._sinks[service] = (*self._sinks.get(service, ()), sink)
            self._waiting[request.id] = answered
        self._flush()
        return cancel

    def close(self, error: DiscoveryError) -> None:
        self._end(error)
        if self._thread is not threading.current_thread():
            self._thread.join(0.5)  # only a slow name lookup takes longer

    def abandon(self) -> None:
        self._wire.abandon()
        self._probe.abandon()

    def _check(self) -> None:
        if self.error:
            raise copy.copy(self.error)

    def _flush(self, deadline: float = 0.0) -> None:
        if self._open:
            try:
                self._wire.flush(deadline)
            except OSError:
                self._wire.interrupt()  # the reading thread reports the loss

    def _end(self, error: DiscoveryError, move_on: int = 0) -> None:
        with self._lock:
            if self.error:
                return
            self._servers.addresses.rotate(-move_on)
            self.error = error
            waiting, self._waiting = self._waiting, {}
            sinks, self._sinks = self._sinks, {}
        self._ended.set()
        if self._wire not in self._servers.silent:
            self._wire.interrupt()
        self._probe.interrupt()
        if self._open:
            self._on_lost()
        while waiting:
            with contextlib.suppress(KeyError):  # the reading thread may be taking one too
                waiting.popitem()[1](error)
        for group in sinks.values():
            for sink in group:
                sink.fail(error)

    # The link's own thread

    def _run(self) -> None:
        url = self._servers.url
        try:
            try:
                self._connect()
                self._read()
            finally:
                park_if_forked(self._pid)
        except DiscoveryError as error:
            self._end(error)
        except (OSError, msgspec.DecodeError) as error:
            self._end(RegistryUnavailableError(f"lost the connection to {url}: {error}"), move_on=1)
        except Exception as error:
            logger.exception("the connection to %s failed unexpectedly", url)
            self._end(RegistryUnavailableError(f"lost the connection to {url}: {error!r}"))
        finally:
            if self._wire not in self._servers.silent:
                self._wire.close()

    def _connect(self) -> None:
        servers, url = self._servers, self._servers.url
        for address in list(servers.addresses):
            park_if_forked(self._pid)
            try:
                servers.open(self._wire, address)
            except (OSError, UnicodeError) as error:  # a server that is starting refuses with an OSError too
                servers.addresses.rotate(-1)
                reason = str(error) or type(error).__name__
            except DiscoveryError as error:
                raise type(error)(f"{url} refused the connection: {error}") from None
            else:
                self._open = True
                return self._wire.flush()
        raise RegistryUnavailableError(f"cannot reach {url}: {reason}")

    def _read(self) -> None:
        wire, silent = self._wire, 0
        while not self.error:
            if (texts := wire.receive(TICK_SECONDS)) is None:
                silent += 1
                if silent == PING_TICKS:
                    wire.ping()
                elif silent == DEAD_TICKS:
                    self._servers.silent.append(wire)
                    raise TimeoutError("the server does not answer pings")
                continue
            silent = 0
            for text in texts:
                message = _decode(text)
                for each in message if isinstance(message, list) else (message,):
                    self._deliver(each)
            wire.check_open()

    def _leave_if_stale(self) -> None:
        """A node that is cut off from its cluster would take this client's instances down with it."""
        servers = self._servers
        while not self._ended.wait(jitter(SEARCH_SECONDS)):
            park_if_forked(self._pid)
            for steps, address in enumerate(list(servers.addresses)[1:] if self._stale else (), 1):
                try:
                    servers.open(self._probe, address, fresh=True)
                except (OSError, UnicodeError, DiscoveryError):
                    continue
                finally:
                    self._probe.close()
                self._end(RegistryUnavailableError(f"left a stale node of {servers.url} for another"), steps)
                return

    def _deliver(self, message: protocol.AnyMessage) -> None:
        if isinstance(message, Reply):
            self._servers.close_silent()
            if finish := self._waiting.pop(message.id or 0, None):
                finish(message.error.to_error() if message.error else message)
            return
        if isinstance(message, Health):
            self._stale = message.stale
            if not self._search and len(self._servers.addresses) > 1:
                self._search = threading.Thread(
                    target=self._leave_if_stale, name="discovery-native", daemon=True
                )
                self._search.start()
            return
        topic, policy = (
            (message.service, message.policy) if isinstance(message, Instances) else (EVERY_SERVICE, None)
        )
        for sink in self._sinks.get(topic, ()):
            if message.full:
                sink.replace(message.changed, policy=policy, stale=message.stale)
            else:
                sink.update(message.changed, message.removed, policy=policy, stale=message.stale)
