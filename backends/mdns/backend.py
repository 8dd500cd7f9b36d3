import asyncio
import concurrent.futures
import contextlib
import ipaddress
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import msgspec
import zeroconf

from discovery.backend import Backend, Cancel, Sink
from discovery.errors import ClosedError, ConfigurationError, RegistryUnavailableError
from discovery.model import Registration, ServiceInstance
from discovery.settings import Settings
from discovery.url import RegistryUrl

from . import records
from .directory import Directory
from .station import Station

T = TypeVar("T")

_inherited: list[object] = []
"""A parent's event loops, kept from the collector: tidying one up would act on the parent's selector."""


class _Options(msgspec.Struct):
    """There are none."""


class MdnsBackend(Backend):
    """Hands each call to a `Station` on a thread of its own, which starts on first use."""

    remote = False  # there is no registry to lose: whoever can be called can be heard

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        super().__init__(url, settings)
        if url.tls and not (url.ca_file or url.cert_file):  # the files may be meant for another registry
            raise ConfigurationError(f"url {url} asks for TLS, which this backend does not have")
        url.parse_options(_Options)
        try:
            self._interfaces = [str(ipaddress.ip_address(host)) for host, port in url.hosts if not port]
        except ValueError:
            self._interfaces = []
        if url.path or len(self._interfaces) != len(url.hosts):
            raise ConfigurationError(f"url {url} may name only this machine's IP addresses, with no port")
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._station: Station | None = None
        self._closed = False

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        return self._read(lambda directory: list(directory.services.get(service_id, {}).values()))

    def get_services(self) -> Sequence[str]:
        return self._read(lambda directory: list(directory.services))

    def watch(self, service_id: str, sink: Sink[ServiceInstance]) -> Cancel:
        def start(directory: Directory) -> Cancel:
            sink.replace(directory.services.get(service_id, {}).values())
            directory.sinks.setdefault(service_id, []).append(sink)
            return lambda: directory.unwatch(service_id, sink)

        return self._on_loop(self._read(start))

    def watch_services(self, sink: Sink[str]) -> Cancel:
        def start(directory: Directory) -> Cancel:
            sink.replace(directory.services)
            directory.name_sinks.append(sink)
            return lambda: directory.name_sinks.remove(sink)

        return self._on_loop(self._read(start))

    def check(self, registration: Registration) -> None:
        records.encode(registration, self.url.namespace, 0)

    def register(self, registration: Registration) -> None:
        self._call(lambda station: station.announce(registration))

    def deregister(self, registration: Registration) -> None:
        self.deregister_all([registration])

    def deregister_all(self, registrations: Sequence[Registration]) -> None:
        if self._station:
            self._call(lambda station: station.say_goodbye(registrations))

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        if self._loop and self._thread:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(1)

    def abandon(self) -> None:
        self._closed, self._lock = True, threading.Lock()
        _inherited.append(self)
        for reader in self._station.zeroconf.engine.readers if self._station else ():
            # The descriptor stays taken, as the objects that own it will never learn of this.
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), reader.fileno, inheritable=False)

    def _read(self, read: Callable[[Directory], T]) -> T:
        async def listen(station: Station) -> T:
            await station.listen(patience=self.settings.timeout * 0.7)
            return read(station.directory)

        return self._call(listen)

    def _on_loop(self, function: Cancel) -> Cancel:
        def call() -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                if self._loop and not self._closed:
                    self._loop.call_soon_threadsafe(function)

        return call

    def _call(self, function: Callable[[Station], Awaitable[T]]) -> T:
        with self._lock:
            if self._closed:
                raise ClosedError(f"the link to {self.url} is closed")
            if not self._loop:
                self._loop = asyncio.SelectorEventLoop()
                self._thread = threading.Thread(
                    target=self._run, args=[self._loop], name="discovery-mdns", daemon=True
                )
                self._thread.start()
            future = asyncio.run_coroutine_threadsafe(self._with_station(function), self._loop)
        try:
            return future.result(self.settings.timeout)
        except concurrent.futures.CancelledError:
            raise ClosedError(f"the link to {self.url} is closed") from None
        except TimeoutError:
            future.cancel()
            raise RegistryUnavailableError(f"{self.url} did not answer in time") from None

    async def _with_station(self, function: Callable[[Station], Awaitable[T]]) -> T:
        try:
            station = self._station = self._station or Station(self._interfaces, self.url.namespace)
            await station.start()
        except (OSError, RuntimeError, zeroconf.Error) as error:
            raise RegistryUnavailableError(f"cannot join the network for {self.url}: {error}") from None
        return await function(station)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.run_forever()
        loop.run_until_complete(self._leave())
        loop.close()

    async def _leave(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._station:
            await self._station.close()
