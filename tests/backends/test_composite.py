import uuid

import pytest
import requests

from discovery import (
    ClosedError,
    ConfigurationError,
    Discovery,
    Registration,
    RegistryUnavailableError,
    Status,
)
from discovery.testing.contract import BackendContract
from tests.support import free_port, wait_until
from tests.support.registries import real_registry

ME = Registration(service_id="orders", host="127.0.0.1", port=8001)


class TestComposite(BackendContract):
    @pytest.fixture
    def url(self):
        return "memory://old,memory://new,static://"


@pytest.fixture
def urls():
    return [f"memory://{uuid.uuid4().hex}" for _ in range(2)]


@pytest.fixture
def sources(urls):
    with Discovery(urls[0]) as old, Discovery(urls[1]) as new:
        yield old, new


def ports(discovery):
    return sorted(instance.port for instance in discovery.client.get_instances("orders"))


def test_an_app_registers_everywhere_and_is_one_instance(urls, sources):
    with Discovery(urls) as both:
        both.registry.register(ME)
        assert [ports(each) for each in (*sources, both)] == [[8001]] * 3


def test_the_same_address_is_one_instance_and_the_same_id_is_not(urls, sources):
    old, new = sources
    old.registry.register(ME.replace(instance_id="a"))
    new.registry.register_all([ME.replace(instance_id="b"), ME.replace(instance_id="a", port=8002)])
    with Discovery(urls) as both:
        assert ports(both) == [8001, 8002]


@pytest.mark.parametrize("mode", ["merge", "first"])
def test_a_drain_in_any_source_wins(urls, sources, mode):
    with Discovery(urls, composite=mode) as both:
        both.registry.register_all([ME, ME.replace(port=8002)])
        assert ports(both) == [8001, 8002]
        sources[1].backend.set_drained(*ME.key, True)
        wait_until(lambda: ports(both) == [8002])


def test_a_check_that_fails_in_one_source_only_hides_nothing(urls, sources):
    sources[0].registry.register(ME.replace(status=Status.DOWN))
    sources[1].registry.register(ME)
    with Discovery(urls) as both:
        assert ports(both) == [8001]


def test_first_takes_the_first_source_that_has_any_by_order(urls, sources):
    old, new = sources
    old.registry.register(ME)
    with Discovery([urls[0], urls[1] + "?order=-1"], composite="first") as both:
        assert ports(both) == [8001]
        new.registry.register(ME.replace(port=8002))
        wait_until(lambda: ports(both) == [8002])


def test_a_service_can_have_a_source_of_its_own(urls, sources):
    sources[0].registry.register(ME)
    sources[1].registry.register(ME.replace(port=8002))
    with Discovery(urls, sources={"orders": urls[1]}) as both:
        assert ports(both) == [8002]
    with pytest.raises(ConfigurationError, match="sources"):
        Discovery(urls, sources={"orders": "consul"})


def test_no_registry_at_all_is_an_error():
    with Discovery([f"native://127.0.0.1:{free_port()}" for _ in range(2)]) as both:
        with pytest.raises(RegistryUnavailableError):
            both.registry.register(ME)
        with pytest.raises(RegistryUnavailableError):
            both.client.get_instances("orders")


def test_a_closed_one_says_so(urls):
    with Discovery(urls) as both:
        backend = both.backend
    for call in (
        backend.get_services,
        lambda: backend.register(ME),
        lambda: backend.set_drained(*ME.key, True),
    ):
        with pytest.raises(ClosedError):
            call()


def test_each_registry_fails_on_its_own(urls):
    with real_registry("native") as server, Discovery([server.url, urls[0]]) as both:
        both.registry.register(ME)
        wait_until(lambda: ports(both) == [8001] and not both.client.snapshot("orders").stale)
        server.kill()
        wait_until(lambda: both.client.snapshot("orders").stale)
        with pytest.raises(RegistryUnavailableError, match="changed in memory"):
            both.backend.set_drained(*ME.key, False)
        both.registry.register(ME.replace(port=8002))
        both.registry.deregister(ME)
        # The lost registry's last list still has the first instance; the working one knows better.
        wait_until(lambda: ports(both) == [8002])
        server.start_empty()
        with Discovery(server.url) as native:
            wait_until(lambda: ports(native) == [8002])


def test_a_frozen_registry_does_not_hide_the_other(urls, sources):
    sources[0].registry.register(ME)
    with real_registry("native") as server, Discovery([server.url, urls[0]]) as both:
        server.freeze()
        assert ports(both) == [8001]
        both.registry.register(ME.replace(port=8002))
        wait_until(lambda: ports(both) == [8001, 8002])


def test_an_operators_weight_counts_in_any_order_and_through_an_outage(urls):
    with real_registry("native") as server, Discovery([urls[0], server.url]) as both:
        both.registry.register(ME)
        path = f"{server.http}/v1/services/orders/instances/{ME.instance_id}/weight"
        wait_until(lambda: requests.put(path, json={"weight": 0}).ok)
        wait_until(lambda: both.client.get_instances("orders")[0].weight == 0)
        server.kill()
        wait_until(lambda: both.client.snapshot("orders").stale)
        assert both.client.get_instances("orders")[0].weight == 0
