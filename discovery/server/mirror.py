"""`--mirror`: follows every service of other registries into this one."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from discovery.backend import skip_record
from discovery.errors import RegistryUnavailableError, ValidationError
from discovery.facade import Discovery
from discovery.model import EVERY_SERVICE, ServiceInstance, Snapshot
from discovery.server.part import Part
from discovery.server.state import Holder, Registry, encode_instance
from discovery.settings import Settings
from discovery.url import split_urls

if TYPE_CHECKING:
    from discovery.server.app import Server

SOURCE_KEY = "discovery.source"


class Mirrors(Part):
    def __init__(self, server: "Server") -> None:
        super().__init__(server)
        self._mirrors: list[_Mirror] = []
        server.summary["mirrors"] = lambda: [
            {"source": each.holder.name, "error": each.source.client.error and str(each.source.client.error)}
            for each in self._mirrors
        ]

    async def start(self) -> None:
        # Default settings: a token in this process's environment is not meant for the other registry.
        settings = Settings(name="mirror", cache_dir=str(self.server.data_dir / "mirrors"))
        for text in self.server.options.mirror:
            for url in split_urls(text):
                self._mirrors.append(_Mirror(Discovery(url, settings=settings), self.server.registry))
        await asyncio.gather(*(asyncio.to_thread(each.follow) for each in self._mirrors))

    async def stop(self) -> None:
        await asyncio.gather(*(each.source.aclose() for each in self._mirrors))


class _Mirror:
    def __init__(self, source: Discovery, registry: Registry) -> None:
        self.source = source
        self.holder = Holder("mirror", self.source.backend.description)
        self._namespace = self.source.backend.url.namespace
        self._registry = registry
        self._loop = asyncio.get_running_loop()
        self._revisions: dict[str, int] = {}

    def follow(self) -> None:
        """Returns when the source has been read, or has proved out of reach; it is followed either way."""
        client = self.source.client
        client.subscribe(
            EVERY_SERVICE, lambda snapshot: self._loop.call_soon_threadsafe(self._apply, snapshot)
        )
        try:
            names = set(client.get_services())
        except RegistryUnavailableError:
            names = client.cached_services()  # starting empty would take live instances from our callers
        for name in names:
            with contextlib.suppress(ValidationError):
                client.listen(name, lambda snapshot: None).close()  # all at once, since each may have to wait
        for name in names:
            with contextlib.suppress(RegistryUnavailableError, ValidationError):
                client.snapshot(name)
                self._loop.call_soon_threadsafe(lambda name: self._apply(client.snapshot(name)), name)

    def _apply(self, snapshot: Snapshot) -> None:
        name, registry = snapshot.service_id, self._registry
        if snapshot.revision <= (last := self._revisions.get(name, -1)):
            return
        self._revisions[name] = snapshot.revision
        marked = [self._mark(each) for each in snapshot.changed]
        if last == snapshot.revision - 1 and all(marked):
            registry.publish(self.holder, self._namespace, filter(None, marked))
            registry.withdraw(self.holder, self._namespace, [each.key for each in snapshot.removed])
        else:
            instances = list(filter(None, map(self._mark, snapshot.all_instances)))
            registry.replace(self.holder, self._namespace, name, instances)
        if not snapshot.known:
            del self._revisions[name]

    def _mark(self, instance: ServiceInstance) -> ServiceInstance | None:
        if SOURCE_KEY in instance.metadata:
            return None  # servers that mirror each other would keep it alive for ever
        fields = {name: getattr(instance, name) for name in ServiceInstance.__struct_fields__}
        fields["metadata"] = instance.metadata | {SOURCE_KEY: self.holder.name}
        marked = ServiceInstance(**fields)
        try:
            encode_instance(marked)
        except UnicodeError as error:
            skip_record(instance.instance_id, error)
            return None
        return marked
