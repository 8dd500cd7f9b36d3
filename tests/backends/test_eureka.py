"""Against a real Eureka server."""

import time

import pytest

from discovery import Discovery, RegistryUnavailableError, Status, ValidationError
from discovery.testing.contract import BackendContract
from tests.support import free_port, wait_until
from tests.support.registries import real_registry


@pytest.fixture(scope="module")
def server():
    with real_registry("eureka") as server:
        yield server


@pytest.fixture
def url(server):
    return f"{server.url}?poll=0.05"


@pytest.fixture
def discovery(url):
    with Discovery(url, disk_cache=False) as discovery:
        yield discovery


def path(registration):
    return f"/apps/{registration.service_id}/{registration.instance_id}"


def stored(server, registration):
    reply = server.api("GET", path(registration))
    return reply.json()["instance"] if reply.ok else None


def register_foreign(server, app, **fields):
    """As another tool would, and with no heartbeat."""
    instance = {
        "app": app,
        "hostName": "127.0.0.1",
        "ipAddr": "127.0.0.1",
        "port": {"$": 9001, "@enabled": "true"},
        "dataCenterInfo": {"@class": "com.netflix.appinfo.MyDataCenterInfo", "name": "MyOwn"},
    }
    server.api("POST", f"/apps/{app}", json={"instance": instance | fields}).raise_for_status()


def ports(discovery, name):
    return sorted(instance.port for instance in discovery.client.get_instances(name))


class TestEureka(BackendContract):
    pass


def test_an_entry_has_the_fields_that_spring_reads(server, discovery, me):
    discovery.registry.register(me := me.replace(secure=True, weight=3, metadata={"zone": "a"}))
    entry = stored(server, me)
    assert (entry["app"], entry["vipAddress"]) == (me.service_id.upper(), me.service_id)
    assert (entry["hostName"], entry["securePort"]) == ("127.0.0.1", {"$": 8001, "@enabled": "true"})
    assert entry["metadata"] == {"zone": "a", "weight": "3"}


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"weight": "5"}},
        {"metadata": {"weight": "heavy"}, "weight": 2},
        {"instance_id": ".."},
        {"instance_id": "a;b\\c"},
        {"service_id": "eu/demo.Billing$Api:1.0"},
        {"service_id": "delta"},
        {"status": Status.STARTING},
        {"status": Status.OUT_OF_SERVICE},
        {"status": Status.PENDING},
        {"status": Status.UNKNOWN},
    ],
    ids=str,
)
def test_what_eureka_has_no_place_for_reads_back_the_same(discovery, me, fields):
    discovery.registry.register(me := me.replace(**fields))
    assert discovery.backend.get_instances(me.service_id) == [me.to_instance()]
    assert not list(discovery.backend.renew([me]))
    discovery.registry.deregister(me)
    assert discovery.backend.get_instances(me.service_id) == []


@pytest.mark.parametrize("key", ["@class", "discovery.left"])
def test_a_reserved_metadata_key_is_refused_by_name(discovery, me, key):
    with pytest.raises(ValidationError, match=key):
        discovery.registry.register(me.replace(metadata={key: "x"}))


def test_other_tools_entries_are_found_as_spring_finds_them(server, discovery, caplog):
    register_foreign(server, "LEDGER", instanceId="l 1", vipAddress="Books,accounts")
    register_foreign(server, "LEDGER", instanceId="broken", vipAddress="Books", hostName="no such host")
    register_foreign(server, "NO-VIP", securePort={"$": 9443, "@enabled": "true"})
    assert {"Books", "accounts", "no-vip"} <= set(discovery.client.get_services())
    assert [ports(discovery, name) for name in ("BOOKS", "accounts", "ledger")] == [[9001], [9001], []]
    assert "LEDGER/broken" in caplog.text
    plain = discovery.choose("no-vip")
    assert (plain.instance_id, plain.uri, plain.metadata) == ("127.0.0.1", "https://127.0.0.1:9443", {})

    discovery.backend.set_drained("accounts", "l 1", True)
    wait_until(lambda: not ports(discovery, "accounts"))
    discovery.backend.set_drained("accounts", "l 1", False)
    wait_until(lambda: ports(discovery, "accounts"))


@pytest.mark.parametrize("own", [Status.DOWN, Status.OUT_OF_SERVICE])
def test_a_drain_and_the_owners_status_do_not_undo_each_other(server, discovery, me, own):
    discovery.registry.register(me)
    discovery.registry.set_status(me, own)
    assert stored(server, me)["status"] == own
    discovery.backend.set_drained(*me.key, True)
    discovery.backend.set_drained(*me.key, False)
    assert stored(server, me)["status"] == own
    discovery.backend.set_drained(*me.key, True)
    discovery.registry.set_status(me, Status.UP)
    assert stored(server, me)["status"] == Status.OUT_OF_SERVICE
    discovery.backend.set_drained(*me.key, False)
    assert stored(server, me)["status"] == Status.UP


def test_an_override_to_up_does_not_outrank_the_owner(server, discovery, me):
    discovery.registry.register(me)
    for value in ("OUT_OF_SERVICE", "UP"):
        server.api("PUT", f"{path(me)}/status", params={"value": value}).raise_for_status()
    discovery.registry.set_status(me, Status.OUT_OF_SERVICE)
    assert stored(server, me)["status"] == Status.DOWN
    assert discovery.registry.get_status(me) is Status.OUT_OF_SERVICE


def test_the_owners_status_returns_after_an_override_is_cleared_by_hand(server, discovery, me):
    discovery.registry.register(me)
    discovery.backend.set_drained(*me.key, True)
    server.api("DELETE", f"{path(me)}/status").raise_for_status()
    wait_until(lambda: stored(server, me)["status"] == Status.UP)


def test_resuming_an_instance_that_has_left_removes_what_kept_its_drain(server, discovery, me):
    discovery.registry.register(me)
    discovery.backend.set_drained(*me.key, True)
    discovery.registry.deregister(me)
    assert stored(server, me)["status"] == Status.OUT_OF_SERVICE
    assert discovery.registry.get_status(me) is Status.UNKNOWN
    assert me.service_id not in discovery.client.get_services()
    discovery.backend.set_drained(*me.key, False)
    assert stored(server, me) is None


def test_a_crashed_predecessor_with_a_fast_clock_is_replaced(server, discovery, me):
    ahead = str(int(time.time() + 3600) * 1000)
    app = me.service_id.upper()
    register_foreign(
        server, app, instanceId=me.instance_id, status="OUT_OF_SERVICE", lastDirtyTimestamp=ahead
    )
    discovery.registry.register(me)
    assert discovery.backend.get_instances(me.service_id) == [me.to_instance()]


def test_a_lease_is_renewed_and_one_that_is_not_runs_out(server, me):
    with Discovery(f"{server.url}?poll=0.05&lease=6", disk_cache=False) as discovery:
        discovery.registry.register(me)
        registered = stored(server, me)["leaseInfo"]["registrationTimestamp"]
        discovery.backend.register(me.replace(port=8002))  # past the reconciler, as if its process had died
        assert ports(discovery, me.service_id) == [8001, 8002]
        wait_until(lambda: ports(discovery, me.service_id) == [8001], 40)
        assert stored(server, me)["leaseInfo"]["registrationTimestamp"] == registered


def test_the_next_server_is_used_when_one_is_down(server, me):
    with Discovery(f"eureka://127.0.0.1:{free_port()},127.0.0.1:{server.port}/eureka/") as discovery:
        discovery.registry.register(me)
        assert ports(discovery, me.service_id) == [8001]


def test_a_wrong_path_is_an_error_and_not_an_empty_registry(server, me):
    with Discovery(f"{server.url}/registry") as discovery:
        with pytest.raises(RegistryUnavailableError, match="/registry/apps"):
            discovery.client.get_instances("orders")
        with pytest.raises(RegistryUnavailableError, match="/registry/apps"):
            discovery.registry.register(me)


def test_a_restart_between_two_polls_empties_no_list(server, discovery, me):
    silent = me.replace(port=8002)
    discovery.registry.register(me)
    discovery.backend.register(silent)
    with Discovery(f"{server.url}?poll=30", disk_cache=False) as caller:
        seen = []
        caller.client.subscribe(me.service_id, seen.append)
        server.kill()
        server.start_empty()
        wait_until(lambda: stored(server, me), what="the provider to register again")
        wait_until(caller.client.get_services)  # the next fetch, with no failure before it
        wait_until(lambda: seen[-1].stale and not caller.client.error)
        assert [len(snapshot.instances) for snapshot in seen] == [2] * len(seen)

        # A removal that the server reports applies at once, even to an instance that is held back.
        discovery.backend.register(silent)
        discovery.backend.deregister(silent)
        caller.client.get_services()
        wait_until(lambda: not seen[-1].stale)
        assert ports(caller, me.service_id) == [8001]
