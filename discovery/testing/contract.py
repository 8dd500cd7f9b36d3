"""What every backend must do, as pytest tests.

Subclass `BackendContract` as `Test...`, and provide a fixture `url` that names a running registry.
A source that cannot be written subclasses `ReadOnlyContract`.
"""

import contextlib
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from discovery import (
    ConfigurationError,
    Discovery,
    NoInstancesError,
    NotRegisteredError,
    Registration,
    ServiceInstance,
    Snapshot,
    Status,
    UnsupportedError,
    ValidationError,
)
from discovery.testing.waiting import await_until, wait_until

Connect = Callable[..., Discovery]


def _ports(discovery: Discovery, name: str) -> list[int]:
    return sorted(instance.port for instance in discovery.client.get_instances(name))


def _wait_for_ports(discovery: Discovery, name: str, *ports: int) -> None:
    wait_until(lambda: _ports(discovery, name) == list(ports), what=f"{name} on the ports {ports}")


def _wait_for_record(discovery: Discovery, registration: Registration) -> None:
    try:
        wait_until(
            lambda: registration.to_instance() in discovery.client.get_instances(registration.service_id)
        )
    except AssertionError:
        assert list(discovery.client.get_instances(registration.service_id)) == [registration.to_instance()]


class BackendContract:
    stores_drains = True
    """Whether the registry has an operator's drain."""

    @pytest.fixture
    def connect(self, url: str) -> Iterator[Connect]:
        with contextlib.ExitStack() as stack:
            yield lambda **settings: stack.enter_context(Discovery(url, disk_cache=False, **settings))

    @pytest.fixture
    def provider(self, connect: Connect) -> Discovery:
        return connect()

    @pytest.fixture
    def consumer(self, connect: Connect) -> Discovery:
        return connect()

    @pytest.fixture
    def name(self) -> str:
        return f"orders-{uuid.uuid4().hex[:8]}"

    @pytest.fixture
    def me(self, name: str) -> Registration:
        return Registration(service_id=name, host="127.0.0.1", port=8001)

    def test_an_unknown_service_is_empty(self, consumer: Discovery, name: str) -> None:
        assert not consumer.client.get_instances(name)
        assert name not in consumer.client.get_services()
        with pytest.raises(NoInstancesError):
            consumer.choose(name)

    def test_register_and_deregister(
        self, provider: Discovery, consumer: Discovery, me: Registration
    ) -> None:
        for _ in range(2):
            provider.registry.register(me)
        _wait_for_ports(consumer, me.service_id, 8001)
        wait_until(lambda: me.service_id in consumer.client.get_services())
        wait_until(lambda: provider.registry.get_status(me) is Status.UP)
        for _ in range(2):
            provider.registry.deregister(me)
        _wait_for_ports(consumer, me.service_id)
        wait_until(lambda: provider.registry.get_status(me) is Status.UNKNOWN)

    @pytest.mark.parametrize(
        "fields",
        [
            {
                "weight": 0.25,
                "metadata": {"zone": "a", "app.version": "1.2", "Mixed_Case": "é ü=&,;", "e": ""},
            },
            {"weight": 0, "secure": True, "instance_id": "pod 7/a:b%20?#é"},
            {"host": "::1", "weight": 250, "metadata": {"replicas": 3, "canary": True}},
            {"host": "orders.internal.example", "scheme": "grpc"},
        ],
        ids=["metadata", "id", "ipv6", "scheme"],
    )
    def test_a_record_reads_back_the_same(
        self, provider: Discovery, consumer: Discovery, me: Registration, fields: dict[str, Any]
    ) -> None:
        provider.registry.register(me := me.replace(**fields))
        _wait_for_record(consumer, me)
        provider.registry.deregister(me)
        _wait_for_ports(consumer, me.service_id)

    @pytest.mark.parametrize("pattern", ["Order_{}", "{}.v2", "9{}-and-a-rather-long-name-for-a-service"])
    def test_a_name_keeps_its_form(
        self, provider: Discovery, consumer: Discovery, me: Registration, pattern: str
    ) -> None:
        provider.registry.register(me := me.replace(service_id=pattern.format(me.service_id)))
        _wait_for_record(consumer, me)
        wait_until(lambda: me.service_id in consumer.client.get_services())

    def test_what_cannot_be_stored_is_refused_by_name(
        self, provider: Discovery, consumer: Discovery, me: Registration
    ) -> None:
        large = me.replace(port=8002, metadata={f"key{number}": "x" * 600 for number in range(80)})
        try:
            provider.registry.register_all([me, large])
        except ValidationError as error:
            assert "metadata" in str(error)
            assert not consumer.client.get_instances(me.service_id)
        else:
            _wait_for_record(consumer, large)

    def test_registering_again_replaces_the_record(
        self, provider: Discovery, consumer: Discovery, me: Registration
    ) -> None:
        provider.registry.register(me.replace(metadata={"version": "1", "old": "yes"}))
        _wait_for_ports(consumer, me.service_id, 8001)
        provider.registry.register(me := me.replace(metadata={"version": "2"}, weight=3))
        _wait_for_record(consumer, me)
        assert _ports(consumer, me.service_id) == [8001]

    def test_a_batch_and_one_of_it_leaving(
        self, provider: Discovery, consumer: Discovery, me: Registration
    ) -> None:
        provider.registry.register_all(me.replace(port=port) for port in range(8001, 8011))
        _wait_for_ports(consumer, me.service_id, *range(8001, 8011))
        provider.registry.deregister(me)
        _wait_for_ports(consumer, me.service_id, *range(8002, 8011))

    def test_the_owners_status_survives_registering_again(
        self, provider: Discovery, consumer: Discovery, me: Registration
    ) -> None:
        provider.registry.register(me)
        _wait_for_ports(consumer, me.service_id, 8001)
        provider.registry.set_status(me, Status.OUT_OF_SERVICE)
        _wait_for_ports(consumer, me.service_id)
        provider.registry.register(me := me.replace(metadata={"version": "2"}))
        out = me.to_instance().replace(status=Status.OUT_OF_SERVICE)
        wait_until(lambda: consumer.client.snapshot(me.service_id).all_instances == (out,))
        wait_until(lambda: provider.registry.get_status(me) is Status.OUT_OF_SERVICE)
        provider.registry.set_status(me, Status.UP)
        _wait_for_record(consumer, me)

    def test_health_and_the_owners_status_are_apart(
        self, provider: Discovery, consumer: Discovery, me: Registration
    ) -> None:
        provider.registry.register(me)
        provider.registry.set_health(me, False)
        provider.registry.set_status(me, Status.OUT_OF_SERVICE)
        provider.registry.set_status(me, Status.UP)
        wait_until(lambda: consumer.registry.get_status(me) is Status.DOWN)
        _wait_for_ports(consumer, me.service_id)
        provider.registry.set_health(me, True)
        _wait_for_ports(consumer, me.service_id, 8001)

    def test_an_operators_drain_outlives_a_restart(
        self, connect: Connect, consumer: Discovery, me: Registration
    ) -> None:
        with connect() as first:
            first.registry.register(me)
            _wait_for_ports(consumer, me.service_id, 8001)
            if not self.stores_drains:
                with pytest.raises(UnsupportedError):
                    consumer.backend.set_drained(*me.key, True)
                return
            for drained in (True, False):
                with pytest.raises(NotRegisteredError):
                    consumer.backend.set_drained(me.service_id, "nobody", drained)
            consumer.backend.set_drained(*me.key, True)
            _wait_for_ports(consumer, me.service_id)
        wait_until(lambda: not consumer.client.snapshot(me.service_id).known)
        second = connect()
        second.registry.register(me)
        second.registry.set_status(me, Status.UP)
        wait_until(lambda: consumer.client.snapshot(me.service_id).known)
        assert not consumer.client.get_instances(me.service_id)
        consumer.backend.set_drained(*me.key, False)
        _wait_for_ports(consumer, me.service_id, 8001)

    def test_a_subscriber_follows_a_service_that_comes_later(
        self, provider: Discovery, consumer: Discovery, me: Registration
    ) -> None:
        seen: list[Snapshot] = []
        with consumer.client.subscribe(me.service_id, seen.append):
            wait_until(lambda: seen)
            for _ in range(2):
                provider.registry.register(me)
                wait_until(lambda: seen[-1].instances)
                provider.registry.deregister(me)
                wait_until(lambda: not seen[-1].known)
        assert [len(snapshot.instances) for snapshot in seen] == [0, 1, 0, 1, 0]
        assert not any(snapshot.stale for snapshot in seen)

    def test_a_subscriber_follows_every_service(
        self, provider: Discovery, consumer: Discovery, me: Registration
    ) -> None:
        later = me.replace(service_id=f"{me.service_id}-later")
        sizes: dict[str, int] = {}
        provider.registry.register(me)
        with consumer.client.subscribe("*", lambda new: sizes.update({new.service_id: len(new.instances)})):
            wait_until(lambda: sizes.get(me.service_id) == 1)
            provider.registry.register(later)
            wait_until(lambda: sizes.get(later.service_id) == 1)
            provider.registry.deregister(later)
            wait_until(lambda: sizes[later.service_id] == 0)

    def test_a_namespace_is_isolated_or_refused(
        self, connect: Connect, consumer: Discovery, me: Registration
    ) -> None:
        try:
            staging = connect(namespace="staging")
        except ConfigurationError as error:
            assert "namespace" in str(error)
            return
        staging.registry.register(me)
        consumer.registry.register(me.replace(port=8002))
        _wait_for_ports(connect(namespace="staging"), me.service_id, 8001)
        _wait_for_ports(consumer, me.service_id, 8002)

    def test_closing_deregisters_and_leaves_no_thread(self, connect: Connect, me: Registration) -> None:
        before = set(threading.enumerate())
        provider = connect()
        assert set(threading.enumerate()) <= before
        provider.registry.register(me)
        provider.client.subscribe(me.service_id, lambda snapshot: None)
        _wait_for_ports(provider, me.service_id, 8001)
        provider.close()
        provider.close()
        wait_until(lambda: set(threading.enumerate()) <= before, 5, "threads to end")
        _wait_for_ports(connect(), me.service_id)

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_a_forked_child_looks_up_and_leaves_its_parent_registered(
        self, provider: Discovery, connect: Connect, me: Registration
    ) -> None:
        provider.registry.register(me)
        _wait_for_ports(provider, me.service_id, 8001)
        if (child := os.fork()) == 0:
            code = 1
            try:
                _wait_for_ports(provider, me.service_id, 8001)
                wait_until(lambda: not provider.client.snapshot(me.service_id).stale)
                provider.close()
                code = 0
            finally:
                os._exit(code)
        assert os.waitpid(child, 0)[1] == 0
        provider.registry.register(me.replace(port=8002))
        _wait_for_ports(provider, me.service_id, 8001, 8002)
        _wait_for_ports(connect(), me.service_id, 8001, 8002)

    @pytest.mark.asyncio
    async def test_the_async_twins(self, provider: Discovery, consumer: Discovery, me: Registration) -> None:
        seen: list[Snapshot] = []

        async def listener(snapshot: Snapshot) -> None:
            seen.append(snapshot)

        async with await consumer.client.asubscribe(me.service_id, listener):
            await provider.registry.aregister(me)
            await await_until(lambda: seen and seen[-1].instances)
            assert list(await consumer.client.aget_instances(me.service_id)) == [me.to_instance()]
            assert await consumer.achoose(me.service_id) == me.to_instance()
            await provider.registry.aderegister(me)
            await await_until(lambda: not seen[-1].instances)


class ReadOnlyContract:
    """Also needs a fixture `listed`: the instances of one service that the source holds."""

    @pytest.fixture
    def consumer(self, url: str) -> Iterator[Discovery]:
        with Discovery(url, disk_cache=False) as discovery:
            yield discovery

    def test_an_unknown_service_is_empty(self, consumer: Discovery) -> None:
        assert not consumer.client.get_instances("nobody")
        with pytest.raises(NoInstancesError):
            consumer.choose("nobody")

    def test_lookups_and_subscribers_agree(self, consumer: Discovery, listed: list[ServiceInstance]) -> None:
        name, expected = listed[0].service_id, {instance.address for instance in listed}
        seen: list[Snapshot] = []
        with consumer.client.subscribe(name, seen.append):
            wait_until(lambda: seen)
        assert {instance.address for instance in seen[0].instances} == expected
        assert {instance.address for instance in consumer.client.get_instances(name)} == expected
        assert consumer.choose(name).address in expected

    def test_writing_is_refused(self, consumer: Discovery) -> None:
        with pytest.raises(UnsupportedError):
            consumer.registry.register(Registration(service_id="orders", host="127.0.0.1", port=8001))
