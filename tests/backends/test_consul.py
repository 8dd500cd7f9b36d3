"""On one real agent: the contract, and what other tools write and see."""

import http.server
import threading

import psutil
import pytest

from discovery import ConfigurationError, Discovery, Status, ValidationError
from discovery.backends.consul import ConsulRegistration, HttpCheck
from discovery.testing.contract import BackendContract
from tests.support import free_port, wait_until
from tests.support.registries import real_registry


@pytest.fixture(scope="module")
def consul():
    with real_registry("consul") as server:
        yield server


class TestConsul(BackendContract):
    @pytest.fixture
    def url(self, consul):
        return consul.url


class TestConsulOverSharedQueries(BackendContract):
    """As a process that follows more services than it has connections for."""

    @pytest.fixture
    def url(self, consul):
        return f"{consul.url}?watches=0"


@pytest.fixture
def discovery(consul):
    with Discovery(consul.url) as discovery:
        yield discovery


def health(consul, name, **params):
    return consul.api("GET", f"health/service/{name}", params=params).json()


def put_in_catalog(consul, node, service, checks=()):
    checks = [{"Name": "check", "ServiceID": service["ID"], **check} for check in checks]
    body = {"Node": node, "Address": f"10.0.0.{node[-1]}", "Service": service, "Checks": checks}
    consul.api("PUT", "catalog/register", json=body).raise_for_status()


def test_spring_reads_an_ordinary_entry(consul, name):
    me = ConsulRegistration(
        service_id=name, host="10.0.0.1", port=8001, weight=3, metadata={"zone": "a"}, tags=["v=2"]
    )
    with Discovery(f"{consul.url}?tags=python,blue") as discovery:
        discovery.registry.register(me)
        (entry,) = health(consul, name, passing=1)
        assert discovery.client.get_instances(name) == (me.to_instance(),)
    service = entry["Service"]
    assert (service["ID"], service["Address"], service["Port"]) == (me.instance_id, "10.0.0.1", 8001)
    assert service["Meta"] == {"zone": "a", "secure": "false"}
    assert service["Tags"] == ["python", "blue", "v=2"]
    assert service["Weights"]["Passing"] == 3
    assert f"service:{me.instance_id}" in [check["CheckID"] for check in entry["Checks"]]


def test_other_tools_entries_are_read_and_broken_ones_skipped(consul, discovery, name, caplog):
    def put(node, id, checks=(), **fields):
        put_in_catalog(consul, node, {"ID": id, "Service": name, "Port": 80, **fields}, checks)

    put("vm-1", "spring-3", Address="10.1.1.1", Meta={"secure": "true", "zone": "a"})
    put("vm-1", "spring-2", Tags=["secure=false", "zone=b", "bare"], Port=81)
    put("vm-1", "same-everywhere", Port=82)
    put("vm-2", "same-everywhere", Port=82)
    put("vm-2", "warns", [{"CheckID": "w", "Status": "warning"}], Weights={"Passing": 9, "Warning": 2})
    put("vm-2", "fails", [{"CheckID": "f", "Status": "critical", "Output": "refused"}], Port=83)
    put("vm-2", "no-port", Port=0)
    put("vm-2", "garbled", Meta={"discovery-v1-0": "{"})
    put("vm-2", "bad-host", Address="http://x/")
    put("vm-2", "other-case", Service=name.upper())
    found = {
        each.instance_id: (each.uri, each.metadata, each.weight, each.status)
        for each in discovery.client.snapshot(name).all_instances
    }
    assert found == {
        "spring-3": ("https://10.1.1.1:80", {"zone": "a"}, 1, Status.UP),
        "spring-2": ("http://10.0.0.1:81", {"zone": "b"}, 1, Status.UP),
        "same-everywhere@vm-1": ("http://10.0.0.1:82", {}, 1, Status.UP),
        "same-everywhere@vm-2": ("http://10.0.0.2:82", {}, 1, Status.UP),
        "warns": ("http://10.0.0.2:80", {}, 2, Status.UP),
        "fails": ("http://10.0.0.2:83", {}, 1, Status.DOWN),
    }
    assert all(f"{name}/{id}" in caplog.text for id in ("no-port", "garbled", "bad-host"))


@pytest.mark.parametrize(
    "metadata",
    [
        {"secure": "maybe", "consul-x": "1", "discovery-v1-0": "mine", "k" * 200: "é" * 300},
        {f"key{number}": "value" for number in range(256)},
        {"large": "x" * 30_000},
    ],
    ids=["reserved", "many", "large"],
)
def test_metadata_past_consuls_limits_reads_back(discovery, me, metadata):
    discovery.registry.register(me := me.replace(metadata=metadata, weight=1_000_000))
    assert discovery.backend.get_instances(me.service_id) == [me.to_instance()]


def test_names_that_are_paths(discovery, me):
    discovery.registry.register(me := me.replace(service_id=f"eu/{me.service_id}:1.0$@@"))
    assert discovery.client.get_instances(me.service_id) == (me.to_instance(),)
    assert not discovery.client.get_instances("../../agent/self")
    with pytest.raises(ValidationError, match="service_id"):
        discovery.registry.register(me.replace(service_id="a//b"))


def test_two_services_may_share_an_instance_id(consul, discovery, me):
    first = me.replace(instance_id=f"pod-{me.service_id}")
    second = first.replace(service_id=f"{me.service_id}-admin", port=8002)
    discovery.registry.register_all([first, second])
    assert health(consul, first.service_id)[0]["Service"]["ID"] == first.instance_id
    assert discovery.backend.get_instances(second.service_id) == [second.to_instance()]
    discovery.registry.deregister(first)
    discovery.registry.set_status(second, Status.OUT_OF_SERVICE)
    assert [each.status for each in discovery.backend.get_instances(second.service_id)] == ["OUT_OF_SERVICE"]
    discovery.registry.deregister(second)
    assert not health(consul, second.service_id)


@pytest.mark.parametrize("status", [Status.STARTING, Status.DOWN, Status.OUT_OF_SERVICE, "drained"])
def test_an_entry_that_may_not_be_called_never_passes(consul, discovery, me, status):
    if status == "drained":
        discovery.registry.register(me)
        discovery.backend.set_drained(*me.key, True)
        discovery.registry.deregister(me)
    discovery.registry.register(me if status == "drained" else me.replace(status=status))
    (entry,) = health(consul, me.service_id)
    (failing,) = [check for check in entry["Checks"] if check["Status"] == "critical"]
    assert failing["CreateIndex"] == entry["Service"]["CreateIndex"]
    assert discovery.registry.get_status(me) == (Status.OUT_OF_SERVICE if status == "drained" else status)


def test_consuls_own_maintenance_mode_is_not_undone(consul, discovery, me):
    discovery.registry.register(me)
    consul.api("PUT", f"agent/service/maintenance/{me.instance_id}?enable=true").raise_for_status()
    discovery.registry.set_health(me, False)
    discovery.registry.set_health(me, True)
    discovery.registry.set_status(me, Status.UP)
    assert not discovery.backend.renew([me])
    assert discovery.registry.get_status(me) is Status.OUT_OF_SERVICE
    discovery.backend.set_drained(*me.key, False)
    assert discovery.registry.get_status(me) is Status.UP


def test_a_java_instance_can_be_drained(consul, discovery, name, caplog):
    consul.api("PUT", "agent/service/register", json={"Name": name, "ID": "java 1", "Port": 80})
    discovery.backend.set_drained(name, "java 1", True)
    assert not health(consul, name, passing=1)
    assert "ends when that instance deregisters" in caplog.text
    discovery.backend.set_drained(name, "java 1", False)
    assert health(consul, name, passing=1)


def test_an_entry_that_someone_removed_comes_back(consul, discovery, me):
    discovery.registry.register(me)
    consul.api("PUT", f"agent/service/deregister/{me.instance_id}").raise_for_status()
    wait_until(lambda: health(consul, me.service_id, passing=1))


def test_an_http_check_counts_until_it_is_dropped(discovery, name):
    class Unhealthy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503 if self.path == "/ready" else 200)

    with http.server.HTTPServer(("127.0.0.1", free_port()), Unhealthy) as app:
        threading.Thread(target=app.handle_request, daemon=True).start()
        me = ConsulRegistration(
            service_id=name, host="127.0.0.1", port=app.server_port, checks=[HttpCheck("/ready", interval=1)]
        )
        discovery.registry.register(me)
        wait_until(lambda: discovery.registry.get_status(me) is Status.DOWN)
    discovery.registry.register(me.replace(checks=()))
    assert discovery.registry.get_status(me) is Status.UP


def test_lookups_by_tag_and_datacenter(consul, discovery, me):
    tagged = ConsulRegistration(service_id=me.service_id, host=me.host, port=8002, tags=["blue"])
    discovery.registry.register_all([me, tagged])
    with Discovery(f"{consul.url}?query_tag=blue&datacenter=dc1") as blue:
        assert blue.client.get_instances(me.service_id) == (tagged.to_instance(),)
        assert blue.client.get_services() == [me.service_id]
    with (
        Discovery(f"{consul.url}?datacenter=mars") as lost,
        pytest.raises(ConnectionError, match="datacenter"),
    ):
        lost.client.get_instances(me.service_id)


def test_following_300_services_takes_few_connections(consul, discovery, me):
    def connections():
        mine = psutil.Process().net_connections()
        return sum(each.status == "ESTABLISHED" and each.raddr.port == consul.port for each in mine)

    names = [f"{me.service_id}-{number}" for number in range(300)]
    with Discovery(consul.url) as caller:
        for name in names:
            assert not caller.client.get_instances(name)
        discovery.registry.register(last := me.replace(service_id=names[-1]))
        wait_until(lambda: caller.client.get_instances(last.service_id))
        put_in_catalog(consul, "vm-3", {"ID": "no-checks", "Service": names[-2], "Port": 80})
        wait_until(lambda: caller.client.get_instances(names[-2]))
        assert connections() <= 8 + 2 + 3 + 2  # own queries, shared ones, reads; and the provider
        assert not any(caller.client.snapshot(name).stale for name in names)
    discovery.close()
    assert connections() == 0


@pytest.mark.parametrize("query", ["ttl=1", "reap_after=5", "http_check=health", "dc=a", "namespace=staging"])
def test_a_bad_option_is_refused_by_name(query):
    with pytest.raises(ConfigurationError, match=query.partition("=")[0]):
        Discovery(f"consul://127.0.0.1?{query}")


@pytest.mark.parametrize("fields", [{"tags": "blue"}, {"tags": [1]}, {"checks": ["/health"]}])
def test_a_bad_registration_is_refused_by_name(fields):
    with pytest.raises(ValidationError, match=next(iter(fields))):
        ConsulRegistration(service_id="orders", host="127.0.0.1", port=8001, **fields)
