import contextlib
import os
import uuid

import pytest

from discovery import Discovery, Registration
from discovery.balancing.balancer import Balancer
from discovery.balancing.strategies import rng
from tests.balancing.clients import KINDS
from tests.balancing.replica import Replica
from tests.support import free_port


class Fleet:
    """A registry in memory, instances on real sockets, and the events of its balancer."""

    def __init__(self, stack, **settings):
        self._stack = stack
        self.discovery = stack.enter_context(Discovery(f"memory://{uuid.uuid4().hex}", **settings))
        self.events = []
        self.discovery.balancer.add_listener(self.events.append)

    def list(self, port, name="orders", host="127.0.0.1", **fields):
        registration = Registration(service_id=name, host=host, port=port, **fields)
        self.discovery.registry.register(registration)
        return registration

    def serve(self, behave=None, **options):
        """A replica that is not listed."""
        replica = Replica(**options)
        replica.behave = behave
        self._stack.callback(replica.stop)
        return replica

    def add(self, behave=None, name="orders", *, host="127.0.0.1", port=0, tls=None, **fields):
        replica = self.serve(behave, host=host, port=port, tls=tls)
        replica.registration = self.list(replica.port, name, host, **fields)
        return replica

    def add_dead(self, **fields):
        return self.list(free_port(), **fields)

    def client(self, kind, **options):
        client = KINDS[kind](kind, self.discovery, **options)
        self._stack.callback(client.close)
        return client

    def told(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


class Bench(Fleet):
    """Instances that are only listed, and a balancer on a clock that the test moves."""

    def __init__(self, stack, instances=0, **settings):
        super().__init__(stack, **settings)
        rng.seed(7)
        stack.callback(rng.seed)
        self.now = 1000.0
        self.balancer = Balancer(self.discovery.client, self.discovery.settings, lambda: self.now)
        stack.callback(self.balancer.close)
        self.balancer.add_listener(self.events.append)
        self.listed = [self.list(port) for port in range(1, instances + 1)]

    def ports(self, count, **options):
        return [self.balancer.choose("orders", **options).port for _ in range(count)]


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")):
            monkeypatch.delenv(name)


@pytest.fixture
def make_fleet():
    with contextlib.ExitStack() as stack:
        yield lambda **settings: Fleet(stack, **settings)


@pytest.fixture(scope="session")
def make_bench():
    """Of session scope, for property tests, so each use is a `with` block."""

    @contextlib.contextmanager
    def make(instances=0, **settings):
        with contextlib.ExitStack() as stack:
            yield Bench(stack, instances, **settings)

    return make


@pytest.fixture
def fleet(make_fleet):
    return make_fleet()


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def client(fleet, kind):
    return fleet.client(kind)
