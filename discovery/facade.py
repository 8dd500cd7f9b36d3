"""`Discovery`: one object that ties a registry, its cache and a balancer together."""

import atexit
import os
import threading
from collections.abc import Sequence
from typing import Any

import msgspec

from discovery import config
from discovery.backend import Backend, ReadOnlyBackend, load_backend
from discovery.balancing.balancer import Balancer
from discovery.errors import ConfigurationError
from discovery.interfaces import Closeable
from discovery.link import Link
from discovery.model import Registration, ServiceInstance
from discovery.settings import Settings
from discovery.url import RegistryUrl


class Discovery(Closeable):
    """The entry point. Creating one starts no thread and opens no socket.

    `url` is a registry's URL, a list of them or a backend object; other keyword arguments are settings.
    What is not given comes from the configuration, or from `settings` if that has been read already.
    """

    def __init__(
        self,
        url: str | Sequence[str] | Backend | None = None,
        *,
        settings: Settings | None = None,
        **arguments: Any,
    ) -> None:
        if not isinstance(url, Backend):
            arguments["url"] = url
        elif settings is None:
            settings = url.settings
        origins: dict[str, str] = {}
        if settings is None:
            settings, origins = config.load(arguments)
        else:
            settings = msgspec.structs.replace(settings, **config.convert(arguments))
        self.settings: Settings = settings
        try:
            self._link = Link(
                url if isinstance(url, Backend) and settings.enabled else _backend_for(settings)
            )
        except ConfigurationError as error:
            raise ConfigurationError(
                f"with the url from {origins.get('url', 'the settings')}: {error}"
            ) from error
        self.registry = self._link.registry
        self.client = self._link.client
        self.balancer = Balancer(self.client, settings)
        self.choose = self.balancer.choose
        self.achoose = self.balancer.achoose
        self.pick = self.balancer.pick
        self.registration: Registration | None = None
        """This app's own entry, once auto-registration has made it."""
        self.closed = False
        _open[self] = None

    @property
    def backend(self) -> Backend:
        """The registry itself, with no cache in front: instances of every status, and its own extras."""
        return self._link.backend

    def close(self) -> None:
        """Deregister what this process registered, and stop every thread."""
        self.closed = True
        _open.pop(self, None)
        self.balancer.close()
        self._link.close()

    def __repr__(self) -> str:
        return f"<Discovery {self.backend.description}>"

    def _after_fork(self) -> None:
        self._link.after_fork()
        self.balancer.after_fork()


class _Disabled(ReadOnlyBackend):
    """What `enabled=False` leaves: writes do nothing, and no service exists."""

    remote = False
    default_drain = 0.0
    poll_interval = 3600.0

    def register(self, registration: Registration) -> None:
        pass

    deregister = register

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        return ()

    def get_services(self) -> Sequence[str]:
        return ()

    def close(self) -> None:
        pass


def _backend_for(settings: Settings) -> Backend:
    if not settings.enabled:
        return _Disabled(RegistryUrl.parse("disabled://", settings), settings)
    if len(settings.url) > 1:
        from discovery.composite import CompositeBackend

        return CompositeBackend(RegistryUrl.parse("composite://", settings), settings)
    return load_backend(RegistryUrl.parse(settings.url[0], settings), settings)


# Strong references: an entry stays registered, and is removed at exit, whether or not its owner keeps ours.
_open: dict[Discovery, None] = {}
_default: Discovery | None = None
_default_lock = threading.RLock()


def get_default() -> Discovery:
    """The process's `Discovery`, made from the configuration on first use, and again if it was closed."""
    global _default
    if (current := _default) and not current.closed:
        return current
    with _default_lock:
        if _default is None or _default.closed:
            _default = Discovery(settings=_default.settings if _default else None)
        return _default


def set_default(discovery: Discovery | None) -> Discovery | None:
    """Replace the process's `Discovery`, and return the one before."""
    global _default
    previous, _default = _default, discovery
    return previous


def _after_fork() -> None:
    global _default_lock
    _default_lock = threading.RLock()
    for discovery in list(_open):
        discovery._after_fork()


@atexit.register
def _close_all() -> None:
    for discovery in reversed(list(_open)):
        discovery.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
