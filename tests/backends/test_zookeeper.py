"""The contract, and living in one tree with Spring Cloud and other tools."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from discovery import ConfigurationError, Discovery, Registration, Status, ValidationError
from discovery.backends.zookeeper import ZookeeperRegistration, curator
from discovery.backends.zookeeper.connection import Connection
from discovery.testing.contract import BackendContract
from tests.support import wait_until
from tests.support.registries import real_registry

SPRING = "org.springframework.cloud.zookeeper.discovery.ZookeeperInstance"


@pytest.fixture(scope="module")
def server():
    with real_registry("zookeeper") as server:
        yield server


@pytest.fixture(scope="module")
def zk(server):
    with server.client() as client:
        yield client


@pytest.fixture
def d(server):
    with Discovery(server.url, disk_cache=False) as discovery:
        yield discovery


@pytest.fixture
def me(name):
    return Registration(service_id=name, instance_id="b-1", host="127.0.0.1", port=8080)


def entry(metadata=None, **fields):
    payload = {"@class": SPRING, "metadata": metadata or {}}
    return json.dumps({"address": "127.0.0.1", "port": 8080, "payload": payload} | fields).encode()


def stored(zk, registration):
    return json.loads(zk.get("/services/{}/{}".format(*registration.key))[0])


def spring_status(zk, registration):
    return stored(zk, registration)["payload"]["metadata"]["instance_status"]


def statuses(d, name):
    return {instance.instance_id: instance.status for instance in d.client.snapshot(name).all_instances}


class TestContract(BackendContract):
    @pytest.fixture
    def url(self, server):
        return server.url


def test_an_entry_is_what_spring_writes(d, zk, me, name):
    d.registry.register(me.replace(weight=3, metadata={"zone": "a"}))
    record = stored(zk, me)
    assert record.pop("registrationTimeUTC") > 1.7e12
    parts = [("scheme", True), ("://", False), ("address", True), (":", False), ("port", True)]
    metadata = {"zone": "a", "instance_status": "UP", "weight": "3"}
    assert record == {
        "name": name,
        "id": "b-1",
        "address": "127.0.0.1",
        "port": 8080,
        "sslPort": None,
        "payload": {"@class": SPRING, "id": "b-1", "name": name, "metadata": metadata},
        "serviceType": "DYNAMIC",
        "uriSpec": {"parts": [{"value": value, "variable": variable} for value, variable in parts]},
    }
    assert zk.exists(f"/services/{name}/b-1").ephemeralOwner


def test_a_secure_entry_has_both_ports_and_an_ipv6_uri_has_brackets(d, zk, me):
    d.registry.register(me.replace(secure=True, host="::1"))
    record = stored(zk, me)
    assert (record["address"], record["port"], record["sslPort"]) == ("::1", 8080, 8080)
    assert "".join(part["value"] for part in record["uriSpec"]["parts"]) == "scheme://[address]:port"


@given(
    instance_id=st.text(min_size=1).filter(str.isprintable),
    weight=st.floats(0, 1e6) | st.integers(0, 9),
    metadata=st.dictionaries(st.sampled_from(["weight", "a.b"]), st.text() | st.integers(0, 9)),
    scheme=st.sampled_from(["", "https", "grpc"]),
    status=st.sampled_from(Status),
    drained=st.booleans(),
)
def test_any_record_reads_back_the_same(drained, **fields):
    me = Registration(service_id="orders", host="127.0.0.1", port=1, **fields)
    data = curator.encode(me, 0, drained)
    assert curator.decode("orders", curator.entry_name(me.instance_id), data) == me.to_instance()


@pytest.mark.parametrize("instance_id", [".", "..", "a/b", "a%2Fb", "🙂"])
def test_ids_that_zookeeper_forbids_in_a_name(d, me, instance_id):
    d.registry.register(me := me.replace(service_id=f"team/{me.service_id}", instance_id=instance_id))
    assert list(d.client.get_instances(me.service_id)) == [me.to_instance()]
    assert me.service_id in d.client.get_services()
    d.backend.set_drained(*me.key, True)
    wait_until(lambda: statuses(d, me.service_id) == {instance_id: Status.OUT_OF_SERVICE})


def test_a_reserved_metadata_key_is_refused(d, me):
    with pytest.raises(ValidationError, match="instance_status"):
        d.registry.register(me.replace(metadata={"instance_status": "UP"}))


def test_foreign_entries_are_read_and_broken_ones_skipped(d, zk, name, caplog):
    nodes = {
        "plain": entry({"zone": "a", "n": 3, "none": None}, unknown=[1]),
        "bom": b"\xef\xbb\xbf" + entry(),
        "tls": entry(sslPort=8443),
        "only-tls": entry(port=None, sslPort=8443),
        "no-payload": entry(payload=None),
        "text-payload": entry(payload="hello"),
        "other-class": entry(payload={"@class": "org.apache.dubbo.X", "metadata": {"k": "v"}}),
        "lower": entry({"instance_status": "up", "weight": "5"}),
        "blank": entry({"instance_status": "", "weight": "heavy"}),
        "out": entry({"instance_status": "OUT_OF_SERVICE"}),
        "odd": entry({"instance_status": "RESTING"}),
        "disabled": entry(enabled=False),
    }
    broken = {
        "empty": b"",
        "not-json": b"\xff{",
        "list": b"[]",
        "deep": b'{"payload":' + b"[" * 50_000,
        "no-port": entry(port=None),
        "bad-port": entry(port=70_000),
        "bad-host": entry(address="a b/c"),
    }
    for node, data in (nodes | broken).items():
        zk.create(f"/services/{name}/{node}", data, makepath=True)

    found = {instance.instance_id: instance for instance in d.client.snapshot(name).all_instances}
    assert found.keys() == nodes.keys()
    assert {key: each.status for key, each in found.items() if each.status is not Status.UP} == {
        "out": Status.OUT_OF_SERVICE,
        "odd": Status.UNKNOWN,
        "disabled": Status.OUT_OF_SERVICE,
    }
    assert found["plain"].metadata == {"zone": "a", "n": "3"}
    assert found["other-class"].metadata == {"k": "v"}
    assert found["tls"].uri == found["only-tls"].uri == "https://127.0.0.1:8443"
    assert (found["lower"].weight, found["blank"].weight) == (5, 1)
    d.backend.get_instances(name)
    assert [caplog.text.count(f"{name}/{node}'") for node in broken] == [1] * len(broken)

    zk.set(f"/services/{name}/not-json", entry())
    zk.set(f"/services/{name}/plain", b"{")
    wait_until(lambda: statuses(d, name).keys() ^ nodes.keys() == {"not-json", "plain"})


def test_a_name_that_curator_nested_is_read(d, zk, name):
    zk.create(f"/services/{name}/eu/b-1", entry(), makepath=True)
    assert statuses(d, f"{name}/eu") == {"b-1": Status.UP}
    assert statuses(d, name) == {}


def test_a_watch_outlives_the_removal_of_its_directory(d, zk, me, name):
    assert not d.client.get_instances(name)
    for _ in range(2):
        d.registry.register(me)
        wait_until(lambda: d.client.get_instances(name))
        d.registry.deregister(me)
        assert name not in d.client.get_services()
        wait_until(lambda: not zk.exists(f"/services/{name}"), what="the server to remove the container")
        wait_until(lambda: not d.client.get_instances(name))


def test_a_drain_shows_to_spring_and_undoes_nothing(server, d, zk, me):
    d.registry.register(me)
    with Discovery(server.url) as operator:
        operator.backend.set_drained(*me.key, True)
        assert spring_status(zk, me) == "OUT_OF_SERVICE"
        assert operator.registry.get_status(me) is Status.OUT_OF_SERVICE
        d.registry.deregister(me)
        d.registry.register(me)
        d.registry.set_health(me, False)
        assert spring_status(zk, me) == "OUT_OF_SERVICE"
        operator.backend.set_drained(*me.key, False)
        assert spring_status(zk, me) == "DOWN"
        assert operator.registry.get_status(me) is Status.DOWN


def test_the_owner_catches_up_with_a_drain_that_missed_its_entry(d, zk, me, name):
    d.registry.register(me)
    zk.create(f"/services-drained-v1/{name}/b-1", makepath=True)
    wait_until(lambda: spring_status(zk, me) == "OUT_OF_SERVICE")


def test_springs_own_instance_can_be_drained(d, zk, me, name):
    zk.create(f"/services/{name}/b-1", entry({"instance_status": "UP"}), makepath=True, ephemeral=True)
    before = stored(zk, me)
    d.backend.set_drained(*me.key, True)
    assert spring_status(zk, me) == "OUT_OF_SERVICE"
    assert not d.client.get_instances(name)
    d.backend.set_drained(*me.key, False)
    assert stored(zk, me) == before
    wait_until(lambda: d.client.get_instances(name))


def test_a_permanent_entry_outlives_its_process(server, d, zk, name):
    me = ZookeeperRegistration(
        service_id=name, host="127.0.0.1", port=1, service_type="PERMANENT", uri_spec="{scheme}://{address}/a"
    )
    with Discovery(server.url) as first:
        first.registry.register(me)
    record = stored(zk, me)
    assert (record["serviceType"], record["uriSpec"]["parts"][-1]["value"]) == ("PERMANENT", "/a")
    d.registry.deregister(me)
    assert not d.client.get_instances(name)


@pytest.mark.parametrize("field", [{"service_type": "dynamic"}, {"uri_spec": "{scheme://"}])
def test_a_bad_field_is_named(field):
    with pytest.raises(ValidationError, match=next(iter(field))):
        ZookeeperRegistration(service_id="a", host="127.0.0.1", port=1, **field)


@pytest.mark.parametrize(
    ("tail", "directory"),
    [
        ("/apps/eu/", "/apps/eu/services"),
        ("?root=fleet//prod/", "/fleet/prod"),
        ("/apps?namespace=staging", "/apps/namespaces/staging/services"),
    ],
)
def test_chroot_root_and_namespace(server, d, zk, me, name, tail, directory):
    with Discovery(server.url + tail) as inside:
        assert not inside.client.get_instances(name)
        inside.registry.register(me)
        assert zk.get_children(f"{directory}/{name}") == ["b-1"]
        wait_until(lambda: inside.client.get_instances(name))
        assert not d.client.get_instances(name)


@pytest.mark.parametrize(
    ("tail", "word"),
    [("/a/..", "path"), ("?root=.", "path"), ("?session_timeout=0", "session"), ("?acl=private", "username")],
)
def test_a_bad_url_is_refused(tail, word):
    with pytest.raises(ConfigurationError, match=word):
        Discovery(f"zookeeper://127.0.0.1{tail}")


def test_a_large_service_takes_few_round_trips_and_a_change_reads_one_entry(server, d, name, monkeypatch):
    batches, call = [], Connection.call

    def counted(connection, requests, *expected):
        batches.append(len(requests))
        return call(connection, requests, *expected)

    monkeypatch.setattr(Connection, "call", counted)
    fleet = [Registration(service_id=name, host="127.0.0.1", port=port) for port in range(1, 10_001)]
    with Discovery(server.url, timeout=30) as provider, Discovery(server.url, timeout=30) as consumer:
        provider.registry.register_all(fleet)
        assert len(consumer.client.get_instances(name)) == 10_000
        assert sum(map(bool, batches)) < 30
        batches.clear()
        provider.registry.set_status(fleet[0], Status.OUT_OF_SERVICE)
        provider.registry.deregister(fleet[1])
        wait_until(lambda: len(consumer.client.get_instances(name)) == 9_998)
        assert sum(batches) < 30
