"""The Nacos door over time: restarts, silence, overrides that lapse, and limits."""

import asyncio
import contextlib
import signal

import pytest

from discovery import Discovery, RegistryUnavailableError
from discovery.backends.nacos import NacosConfig
from discovery.server.access import SERVER
from discovery.server.app import Server
from discovery.server.events import Dismissed
from discovery.server.nacos import naming, overrides, rpc
from discovery.server.options import Limits, Options
from discovery.server.rules import Override
from tests.server import nacos_support
from tests.server.nacos_support import ports_of
from tests.support import await_until, free_port, wait_until
from tests.support.etcd import Etcd
from tests.support.registries.nacos import Door, call_http

raw = nacos_support.raw


def test_a_restart_keeps_entries_and_costs_callers_no_instance(raw, me):
    snapshots = []
    with Door() as door, Discovery(door.url) as provider, Discovery(door.url) as consumer:
        with NacosConfig(door.url) as config:
            config.publish("app", "kept")
        provider.registry.register(me)
        consumer.client.subscribe(me.service_id, snapshots.append)
        client = raw(door.nacos_port)
        door.process.signal(signal.SIGTERM)
        assert client.next_push()[0] == "ConnectResetRequest"
        assert door.process.wait() == 0
        assert "Traceback" not in door.process.output
        wait_until(lambda: snapshots and snapshots[-1].stale)
        door.kill()
        door.start()
        wait_until(lambda: not snapshots[-1].stale)
        assert all(snapshot.instances == (me.to_instance(),) for snapshot in snapshots)
        assert door.call("GET", "/v1/cs/configs", dataId="app").text == "kept"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_clients_move_to_another_node_and_nobody_sees_a_gap(me, number, monkeypatch):
    monkeypatch.setattr("random.randrange", lambda count: 0)
    snapshots, contents = [], []
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd())
        first, second = (stack.enter_context(Door("--etcd", etcd.url)) for _ in range(2))
        url = f"{first.url},127.0.0.1:{second.nacos_port}"
        stack.enter_context(Discovery(url)).registry.register(me)
        stack.enter_context(NacosConfig(url)).listen(
            "app", lambda entry: contents.append(entry and entry.content)
        )
        consumer = stack.enter_context(Discovery(second.url))
        wait_until(lambda: consumer.client.get_instances(me.service_id))
        consumer.client.subscribe(me.service_id, snapshots.append)
        second.call("POST", "/v1/cs/configs", data={"dataId": "app", "content": "1"})
        wait_until(lambda: contents == [None, "1"])

        first.process.signal(number)
        first.process.wait()
        second.call("POST", "/v1/cs/configs", data={"dataId": "app", "content": "2"})
        wait_until(lambda: contents == [None, "1", "2"])
        wait_until(
            lambda: (
                '"nacos"'
                in call_http(second.port, "GET", "/v1/instances", params={"service": me.service_id}).text
            )
        )
        assert [snapshot.instances for snapshot in snapshots] == [(me.to_instance(),)]


# In this process, where time can be made short


@pytest.fixture
async def start(tmp_path):
    running = {}

    async def start(**options):
        server = Server(Options(port=0, nacos_port=free_port(also=[1000]), data_dir=tmp_path, **options))
        running[server] = asyncio.create_task(server.run())
        await await_until(lambda: not server.registry.starting)
        return server

    yield start
    for server, task in running.items():
        server.stop()
        await task


async def test_a_silent_client_is_asked_and_then_dropped(start, raw, me, monkeypatch):
    monkeypatch.setattr(rpc, "TICK_SECONDS", 0.1)
    port = (await start()).options.nacos_port

    def scenario():
        with Discovery(f"nacos://127.0.0.1:{port}") as ours:
            ours.registry.register(me)
            link = ours.backend._session.current.link
            client = raw(port)
            client.register(me.service_id, 8002)
            assert client.next_push()[0] == "ClientDetectionRequest"
            with pytest.raises(StopIteration):
                client.next_push()
            assert not link.retired
            assert list(ours.client.get_instances(me.service_id)) == [me.to_instance()]

    await asyncio.to_thread(scenario)


async def test_a_client_that_is_asked_to_move_stays_listed(start, me, monkeypatch):
    monkeypatch.setattr("discovery.backends.nacos.session.LINGER_SECONDS", 2)
    server = await start()
    async with Discovery(f"nacos://127.0.0.1:{server.options.nacos_port}") as provider:
        await provider.registry.aregister(me)
        service = server.registry.service("public", me.service_id)
        entry, revision = service.entries[me.instance_id], service.revision
        first = entry.holder
        server.registry.bus.emit(Dismissed())
        await await_until(lambda: not first.entries)
        assert (service.entries, service.revision) == ({me.instance_id: entry}, revision)


async def test_no_empty_list_is_pushed_until_owners_have_had_time(start, raw, name, monkeypatch):
    monkeypatch.setattr(naming, "SETTLE_SECONDS", 1000)
    server = await start()
    client = await asyncio.to_thread(raw, server.options.nacos_port)

    def scenario():
        client.ask("SubscribeServiceRequest", serviceName="gone", subscribe=True)
        client.ask("SubscribeServiceRequest", serviceName=name, subscribe=True)
        client.register(name, 8001)
        return client.next_push()[1]["serviceInfo"]

    assert ports_of((await asyncio.to_thread(scenario))["hosts"]) == [8001]
    next(part for part in server.parts if hasattr(part, "naming")).naming._settle()
    assert (await asyncio.to_thread(client.await_ports))["name"] == "gone"


async def test_an_update_outlasts_registering_again_and_then_lapses(start, raw, name, monkeypatch):
    monkeypatch.setattr(overrides, "TICK_SECONDS", 0.02)
    server = await start()
    port = server.options.nacos_port

    def scenario():
        def update(**fields):
            params = {"serviceName": name, "ip": "127.0.0.1", "port": 8001, **fields}
            assert call_http(port, "PUT", "/nacos/v1/ns/instance", params=params).text == "ok"

        client = raw(port)
        client.register(name, 8001, metadata={"a": "1"})
        update(enabled="false", weight=5, metadata='{"a":"1","b":"2"}')
        client.register(name, 8001, metadata={"a": "2"})
        assert client.hosts(name) == []
        update(enabled="true")
        assert [(host["weight"], host["metadata"]) for host in client.hosts(name)] == [
            (5, {"a": "2", "b": "2"})
        ]
        update(enabled="false")
        client.close()

    await asyncio.to_thread(scenario)
    await await_until(lambda: ("public", name) not in server.registry.services)


async def test_what_an_operator_set_does_not_lapse_with_an_update(start, raw, name, monkeypatch):
    monkeypatch.setattr(overrides, "TICK_SECONDS", 0.02)
    server = await start()
    port, key = server.options.nacos_port, ("public", name, f"{name}-127.0.0.1-8001")

    async def update(**fields):
        params = {"serviceName": name, "ip": "127.0.0.1", "port": 8001, **fields}
        return (await asyncio.to_thread(call_http, port, "PUT", "/nacos/v1/ns/instance", params=params)).ok

    def override():
        return server.registry.service(*key[:2]).overrides.get(key[2])

    client = await asyncio.to_thread(raw, port)
    await asyncio.to_thread(client.register, name, 8001)
    await server.governance.set_metadata(SERVER, *key, {"ours": "1"})
    assert await update(enabled="false", weight=5, metadata="theirs=1")
    await server.governance.drain(SERVER, *key, True)
    await server.governance.set_weight(SERVER, *key, 2)
    client.close()
    await await_until(lambda: not override() or "theirs" not in override().metadata)
    assert override() == Override(drained=True, weight=2, metadata={"ours": "1"})


async def test_the_servers_limits_hold(start, raw, name):
    port = (await start(limits=Limits(connections=1, registrations=1, subscriptions=1))).options.nacos_port

    def scenario():
        client = raw(port)
        assert [client.register(each, 8001)["errorCode"] for each in "ab"] == [0, 400]
        replies = [client.ask("SubscribeServiceRequest", serviceName=each, subscribe=True) for each in "ab"]
        replies += [
            client.ask("ConfigBatchListenRequest", configListenContexts=[{"dataId": each}]) for each in "ab"
        ]
        assert [reply["errorCode"] for reply in replies] == [0, 400, 0, 400]
        assert client.register("a", 8001, weight=2)["errorCode"] == 0
        with (
            Discovery(f"nacos://127.0.0.1:{port}") as ours,
            pytest.raises(RegistryUnavailableError, match="limit"),
        ):
            ours.client.get_services()
        assert call_http(port, "GET", "/nacos/v1/ns/service/list").status_code == 503

    await asyncio.to_thread(scenario)
