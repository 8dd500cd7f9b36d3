"""Our server, through its Nacos door."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import msgspec
import pytest

from discovery import Discovery, RegistryUnavailableError, Status, ValidationError
from discovery.backends.nacos import NacosConfig, NacosRegistration
from discovery.nacos.messages import content_md5
from discovery.nacos.payload import pack
from discovery.testing.contract import BackendContract
from tests.server import nacos_support
from tests.server.nacos_support import ports_of
from tests.support import wait_until
from tests.support.registries.nacos import Door, call_http

raw = nacos_support.raw


@pytest.fixture(scope="module")
def door():
    with Door() as door:
        yield door


@pytest.fixture
def url(door):
    return door.url


@pytest.fixture
def native(door):
    with Discovery(door.native_url) as discovery:
        yield discovery


class TestContract(BackendContract):
    stores_drains = False


# The gRPC port


def test_each_refusal_has_nacos_code(door, raw, name):
    def code(reply):
        assert (reply["kind"], reply["resultCode"]) == ("ErrorResponse", 500)
        return reply["errorCode"]

    stranger, client = raw(door.nacos_port, set_up=False), raw(door.nacos_port)
    assert stranger.ask("ServerCheckRequest")["supportAbilityNegotiation"]
    assert code(stranger.ask("HealthCheckRequest")) == code(stranger.register(name, 8001)) == 301
    assert code(client.ask("FuzzyRequest")) == 302
    assert code(client.send(b"\xff\xff")) == 502
    assert code(client.send(pack(msgspec.Raw(b"{"), name="InstanceRequest"))) == 502
    assert code(client.register(name, "eighty")) == 502
    assert code(client.register(name, 0)) == code(client.register("", 1)) == 400
    assert code(client.register(name, 8001, type="other")) == code(client.register(name, 1, weight=-1)) == 400
    assert code(client.ask("ServiceQueryRequest", serviceName=name, namespace="a b")) == 400
    assert (
        code(client.ask("ConfigPublishRequest", dataId=name, content="x", additionMap={"betaIps": "a"}))
        == 400
    )
    missing = client.ask("ConfigQueryRequest", dataId=name, group="DEFAULT_GROUP")
    assert (missing["kind"], missing["errorCode"]) == ("ConfigQueryResponse", 300)
    assert client.ask("HealthCheckRequest")["resultCode"] == 200


def test_a_server_that_is_starting_says_so(raw):
    with socket.create_server(("127.0.0.1", 0)) as silent_etcd:
        door = Door("--etcd", f"http://127.0.0.1:{silent_etcd.getsockname()[1]}")
        door.wait_until_ready = lambda: door.process.wait_for_port(door.nacos_port + 1000)
        with door:
            assert raw(door.nacos_port, set_up=False).ask("ServerCheckRequest")["errorCode"] == 300
            assert door.call("GET", "/v1/ns/operator/metrics").status_code == 503
            with Discovery(door.url) as client, pytest.raises(RegistryUnavailableError, match="starting"):
                client.client.get_services()


def test_a_connection_has_one_slot_for_each_service(door, raw, name):
    client, other = raw(door.nacos_port), raw(door.nacos_port)
    other.register(name, 8009)
    client.register(name, 8001)
    client.register(name, 8002)
    assert ports_of(client.hosts(name)) == [8002, 8009]
    batch = [{"ip": "127.0.0.1", "port": port} for port in (8003, 8004)]
    client.ask("BatchInstanceRequest", serviceName=name, type="batchRegisterInstance", instances=batch)
    assert ports_of(client.hosts(name)) == [8003, 8004, 8009]
    client.register(name, 8009, type="deregisterInstance")
    assert ports_of(client.hosts(name)) == [8009]
    other.close()
    wait_until(lambda: not client.hosts(name))


def test_both_doors_show_one_state_under_one_governance(door, raw, native, me, name):
    client = raw(door.nacos_port)
    client.ask("SubscribeServiceRequest", serviceName=name, subscribe=True)
    client.register(name, 8002, weight=3, clusterName="east", metadata={"secure": "true", "zone": "a"})
    theirs = me.replace(port=8002, weight=3, secure=True, metadata={"zone": "a", "nacos.cluster": "east"})
    assert list(native.client.get_instances(name)) == [theirs.to_instance()]
    native.registry.register(me)
    before = client.await_ports(8001, 8002)
    assert ports_of(client.hosts(name, cluster="east,west")) == [8002]

    native.backend.set_drained(*theirs.key, True)
    assert client.await_ports(8001)["lastRefTime"] > before["lastRefTime"]
    with Discovery(door.url) as ours:
        assert ours.registry.get_status(theirs) is Status.OUT_OF_SERVICE
    native.registry.set_health(me, False)
    assert [(host["healthy"], host["weight"]) for host in client.hosts(name)] == [(False, 1)]
    assert client.hosts(name, healthyOnly=True) == []


def test_groups_and_pages(door, raw, native, me, name):
    native.registry.register_all(me.replace(service_id=f"{name}@@{each}") for each in "abc")
    client = raw(door.nacos_port)
    page = client.ask("ServiceListRequest", groupName=name, pageNo=2, pageSize=2)
    assert (page["count"], page["serviceNames"]) == (3, ["c"])
    assert not any("@@" in each for each in client.ask("ServiceListRequest")["serviceNames"])
    assert client.hosts("a", groupName=name)[0]["serviceName"] == f"{name}@@a"


def test_a_large_service_and_a_large_entry(door, me, name):
    with Discovery(door.url, timeout=60) as client, NacosConfig(door.url, timeout=60) as config:
        client.registry.register_all(me.replace(port=port) for port in range(1, 10_001))
        assert len(client.client.get_instances(name)) == 10_000
        config.publish(name, content := "x" * 1024 * 1024)
        assert config.get(name).content == content
        with pytest.raises(ValidationError, match="bytes"):
            config.publish(name, content + "x")


def test_a_persistent_instance_is_checked(door, native, name):
    with socket.create_server(("127.0.0.1", 0)) as database:
        port = database.getsockname()[1]
        record = NacosRegistration(service_id=name, host="127.0.0.1", port=port, persistent=True)
        with Discovery(door.url) as owner:
            owner.registry.register(record)
        wait_until(lambda: list(native.client.get_instances(name)) == [record.to_instance()])
        assert (
            door.call("GET", "/v1/ns/instance/list", serviceName=name).json()["hosts"][0]["ephemeral"]
            is False
        )
        with Discovery(door.url) as owner:
            owner.registry.deregister(record)
        assert not native.backend.get_instances(name)


# Configuration


def test_compare_and_set_loses_no_update(door, name):
    def count_up(_):
        with NacosConfig(door.url, timeout=30) as config:
            while True:
                entry = config.get(name)
                if config.publish(
                    name, str(int(entry.content) + 1 if entry else 1), if_md5=entry.md5 if entry else ""
                ):
                    return

    with ThreadPoolExecutor(6) as pool, NacosConfig(door.url) as config:
        list(pool.map(count_up, range(12)))
        assert config.get(name).content == "12"


@pytest.mark.parametrize("tenant", ["", "public"])
def test_a_listener_is_told_in_its_own_words(door, raw, name, tenant):
    client, key = raw(door.nacos_port), {"dataId": name, "group": "DEFAULT_GROUP", "tenant": tenant}

    def listen(md5):
        return client.ask("ConfigBatchListenRequest", configListenContexts=[{**key, "md5": md5}])[
            "changedConfigs"
        ]

    assert listen("") == []
    assert door.call("POST", "/v1/cs/configs", data={"dataId": name, "content": "a=é\r\n"}).text == "true"
    kind, notice = client.next_push()
    assert kind == "ConfigChangeNotifyRequest" and key.items() <= notice.items()
    assert (listen(""), listen(content_md5("a=é\r\n"))) == ([key], [])

    [listed] = call_http(door.port, "GET", "/v1/configs", params={"q": name}).json()["items"]
    assert (listed["data_id"], listed["listeners"]) == (name, 1)
    assert call_http(door.port, "GET", f"/v1/configs/DEFAULT_GROUP/{name}").json()["content"] == "a=é\r\n"
    assert door.call("DELETE", "/v1/cs/configs", dataId=name).text == "true"
    assert door.call("GET", "/v1/cs/configs", dataId=name).status_code == 404


def test_a_long_poll_ends_with_a_change(door, name):
    door.call("POST", "/v1/cs/configs", data={"dataId": name, "group": "g", "content": "1"})
    form = {"Listening-Configs": f"{name}\x02g\x02{content_md5('1')}\x01"}
    with ThreadPoolExecutor(1) as pool:
        poll = pool.submit(
            door.call, "POST", "/v1/cs/configs/listener", data=form, headers={"Long-Pulling-Timeout": "50000"}
        )
        wait_until(lambda: call_http(door.port, "GET", f"/v1/configs/g/{name}").json()["listeners"])
        door.call("POST", "/v1/cs/configs", data={"dataId": name, "group": "g", "content": "2"})
        assert unquote(poll.result().text) == f"{name}\x02g\x01"


# The HTTP port


def test_http_registration_lives_by_its_heartbeats(door, native, name):
    about = {"serviceName": f"shop@@{name}", "ip": "127.0.0.1", "port": 8001}

    def beat(**more):
        return door.call("PUT", "/v1/ns/instance/beat", **about, **more).json()["code"]

    assert beat() == 20404
    assert (
        door.call("POST", "/v1/ns/instance", data={**about, "weight": 2, "metadata": "zone=a"}).text == "ok"
    )
    assert beat() == 10200
    [instance] = native.backend.get_instances(f"shop@@{name}")
    assert (instance.weight, instance.metadata) == (2, {"zone": "a"})
    listed = door.call("GET", "/v1/ns/instance/list", serviceName=name, groupName="shop").json()
    assert (listed["name"], ports_of(listed["hosts"])) == (f"shop@@{name}", [8001])
    assert door.call("GET", "/v1/ns/instance", **about).json()["metadata"] == {"zone": "a"}
    assert (
        name
        in door.call("GET", "/v1/ns/service/list", groupName="shop", pageNo=1, pageSize=99).json()["doms"]
    )
    assert door.call("DELETE", "/v1/ns/instance", **about).text == "ok"
    assert beat() == 20404

    seen = []
    native.client.subscribe(f"shop@@{name}", lambda snapshot: seen.append(len(snapshot.instances)))
    full = {"ip": "127.0.0.1", "port": 8001, "metadata": {"preserved.heart.beat.timeout": "1000"}}
    assert beat(beat=json.dumps(full)) == 10200
    wait_until(lambda: seen == [0, 1, 0])


@pytest.mark.parametrize(
    "bad",
    [
        {"port": "x"},
        {"ip": ""},
        {"weight": "nan"},
        {"metadata": "{"},
        {"metadata": "[]"},
        {"serviceName": ""},
    ],
)
def test_bad_http_parameters(door, name, bad):
    reply = door.call("POST", "/v1/ns/instance", **{"serviceName": name, "ip": "127.0.0.1", "port": 1, **bad})
    assert reply.status_code == 400


def test_an_update_that_is_refused_changes_nothing(door, raw, name):
    (client := raw(door.nacos_port)).register(name, 8001)
    about = {"serviceName": name, "ip": "127.0.0.1", "port": 8001}
    assert door.call("PUT", "/v1/ns/instance", **about, weight=5, metadata="=1").status_code == 400
    assert client.hosts(name)[0]["weight"] == 1


@pytest.mark.parametrize("headers", [{"Origin": "http://other.example"}, {"Host": "other.example"}])
def test_a_foreign_web_page_is_refused(door, name, headers):
    form = {"dataId": name, "content": "x"}
    assert door.call("POST", "/v1/cs/configs", data=form, headers=headers).status_code == 403
    assert door.call("GET", "/v1/ns/service/list", headers=headers).status_code == 403


def test_each_port_has_its_own_routes(door):
    assert call_http(door.nacos_port, "GET", "/v1/summary").status_code == 404
    assert call_http(door.port, "GET", "/nacos/v1/ns/service/list").status_code == 404
    assert call_http(door.port, "GET", "/v1/summary").json()["nacos"]["port"] == door.nacos_port
    assert "discovery_nacos_connections" in call_http(door.port, "GET", "/metrics").text


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_port_that_is_taken_is_named(offset):
    door = Door()
    with (
        contextlib.closing(door),
        socket.create_server(("127.0.0.1", door.nacos_port + offset)),
        door.launch() as process,
    ):
        assert process.wait(60) != 0
        assert f"127.0.0.1:{door.nacos_port + offset} for Nacos" in process.output
        assert "Traceback" not in process.output
