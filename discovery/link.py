"""One registry as the SDK uses it: a backend, with the reconciler and the cache in front of it."""

from discovery.backend import Backend
from discovery.cache import CachedClient
from discovery.reconciler import Reconciler


class Link:
    def __init__(self, backend: Backend) -> None:
        disk = None
        if backend.remote and backend.settings.disk_cache:
            from discovery.cache.disk import DiskCache  # slow to import

            disk = DiskCache(backend.url, backend.settings)
        self.backend = backend
        self.registry = Reconciler(backend)
        self.client = CachedClient(backend, disk)

    def after_fork(self) -> None:
        self.backend = self.backend.forked()
        self.registry.attach(self.backend)
        self.client.attach(self.backend)

    def close(self) -> None:
        self.client.stop()
        self.registry.close()  # closes the backend, which ends the calls that the cache's threads are in
        self.client.close()
