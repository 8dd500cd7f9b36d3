"""A backend that a test drives by hand, to reach orders of events that a real registry rarely gives."""

import threading

from discovery import Registration, config
from discovery.backend import Backend
from discovery.url import RegistryUrl
from tests.support import wait_until


def record(port, **fields):
    return Registration(service_id="orders", host="127.0.0.1", port=port, **fields)


def instance(port, **fields):
    return record(port, **fields).to_instance()


class ManualBackend(Backend):
    poll_interval = 0.02

    def __init__(self, url="manual://", watches=True, **settings):
        loaded = config.load(settings).settings
        super().__init__(RegistryUrl.parse(url, loaded), loaded)
        self.entries = {}
        self.sinks = {}
        self.error = None
        self.watches = watches
        self.watch_count = 0
        self.writing = threading.Event()
        self.may_write = threading.Event()
        self.may_write.set()

    def _reach(self):
        if self.error:
            raise self.error

    def get_instances(self, service_id):
        self._reach()
        return [each.to_instance() for each in list(self.entries.values()) if each.service_id == service_id]

    def get_services(self):
        self._reach()
        return list({name for name, _ in list(self.entries)})

    def watch(self, service_id, sink):
        if not self.watches:
            return None
        self.watch_count += 1
        sink.replace(self.get_instances(service_id))
        self.sinks[service_id] = sink
        return lambda: self.sinks.pop(service_id, None)

    def sink(self, service_id="orders"):
        return wait_until(lambda: self.sinks.get(service_id))

    def register(self, registration):
        self.writing.set()
        assert self.may_write.wait(20)
        self._reach()
        self.entries[registration.key] = registration

    def deregister(self, registration):
        self._reach()
        self.entries.pop(registration.key, None)

    def renew(self, registrations):
        self._reach()
        return [each for each in registrations if each.key not in self.entries]

    def holding(self, *ports):
        self.entries = {record(port).key: record(port) for port in ports}
        return self

    def close(self):
        self.may_write.set()
