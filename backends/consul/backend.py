from collections.abc import Iterable, Sequence
from typing import Self

from discovery.backend import Backend, Cancel, Sink
from discovery.model import Registration, ServiceInstance
from discovery.settings import Settings
from discovery.url import RegistryUrl

from .api import Agents
from .catalog import Catalog
from .drains import Drains
from .records import instances
from .registrar import Registrar
from .settings import Options
from .watches import Watches


class ConsulBackend(Backend):
    has_namespaces = False

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        self._given_url = url
        self._agents = agents = Agents(url, settings)
        super().__init__(agents.url, settings)
        options = url.parse_options(Options)
        self._catalog = Catalog(agents, options)
        hold_back = self.default_hold_back if settings.hold_back is None else settings.hold_back
        self._watches = Watches(agents, self._catalog, options.watches, hold_back)
        self._registrar = Registrar(agents, options)
        self._drains = Drains(agents, self._catalog, options.datacenter)

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        return instances(self._catalog.entries(service_id))

    def get_services(self) -> Sequence[str]:
        return self._catalog.names()

    def watch(self, service_id: str, sink: Sink[ServiceInstance]) -> Cancel:
        return self._watches.watch(service_id, sink)

    def watch_services(self, sink: Sink[str]) -> Cancel:
        return self._watches.watch_names(sink)

    def check(self, registration: Registration) -> None:
        self._registrar.check(registration)

    def register(self, registration: Registration) -> None:
        self.register_all([registration])

    def register_all(self, registrations: Iterable[Registration]) -> None:
        self._registrar.register_all(list(registrations))

    def deregister(self, registration: Registration) -> None:
        self.deregister_all([registration])

    def deregister_all(self, registrations: Sequence[Registration]) -> None:
        self._registrar.deregister_all(registrations)

    def renew(self, registrations: Sequence[Registration]) -> Iterable[Registration]:
        return list(self._registrar.renew(registrations))

    def set_drained(self, service_id: str, instance_id: str, drained: bool) -> None:
        self._drains.set(service_id, instance_id, drained)

    def close(self) -> None:
        self._agents.link.close()
        self._watches.close()

    def abandon(self) -> None:
        self._agents.link.abandon()

    def forked(self) -> Self:
        self.abandon()
        return type(self)(self._given_url, self.settings)
