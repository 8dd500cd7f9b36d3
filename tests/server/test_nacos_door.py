"""Our server, through its Nacos door. `Raw` is a client on grpcio that does only what a test tells it."""

import asyncio
import contextlib
import json
import queue
import signal
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import grpc
import msgspec
import pytest
import trustme

from discovery import AuthError, Discovery, Registration, RegistryUnavailableError, Status, ValidationError
from discovery.backends.nacos import NacosConfig, NacosRegistration
from discovery.nacos.messages import content_md5
from discovery.nacos.payload import STREAM_METHOD, UNARY_METHOD, pack, unpack
from discovery.server.app import Server
from discovery.server.events import Dismissed
from discovery.server.nacos import naming, overrides, rpc
from discovery.server.options import Limits, Options
from discovery.testing.contract import BackendContract
from tests.support import await_until, free_port, wait_until
from tests.support.etcd import Etcd
from tests.support.registries.nacos import Door, call_http


class Raw:
    def __init__(self, port, *, set_up=True, token=None):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.insecure_channel(f"127.0.0.1:{port + 1000}", options)
        self.token, self.outbox = token, queue.SimpleQueue()
        if set_up:
            self.stream = self.channel.stream_stream(STREAM_METHOD)(iter(self.outbox.get, None), timeout=120)
            self.tell("ConnectionSetupRequest", abilityTable={}, labels={"AppName": "raw"})
            assert self.next_push()[0] == "SetupAckRequest"

    def send(self, data):
        envelope = unpack(self.channel.unary_unary(UNARY_METHOD)(data, timeout=30))
        return {"kind": envelope.type, **json.loads(envelope.body)}

    def ask(self, kind, **body):
        return self.send(pack(body, self.token, name=kind))

    def tell(self, kind, **body):
        self.outbox.put(pack(body, name=kind))

    def next_push(self):
        envelope = unpack(next(self.stream))
        return envelope.type, json.loads(envelope.body)

    def register(self, name, port, type="registerInstance", **fields):
        instance = {"ip": "127.0.0.1", "port": port, **fields}
        return self.ask("InstanceRequest", serviceName=name, type=type, instance=instance)

    def hosts(self, name, **fields):
        return self.ask("ServiceQueryRequest", serviceName=name, **fields)["serviceInfo"]["hosts"]

    def await_ports(self, *ports):
        while True:
            kind, body = self.next_push()
            if kind == "NotifySubscriberRequest" and ports_of(body["serviceInfo"]["hosts"]) == list(ports):
                return body["serviceInfo"]

    def close(self):
        self.outbox.put(None)
        self.channel.close()


def ports_of(hosts):
    return sorted(host["port"] for host in hosts)


@pytest.fixture(scope="module")
def door():
    with Door() as door:
        yield door


@pytest.fixture
def url(door):
    return door.url


@pytest.fixture
def raw():
    with contextlib.ExitStack() as stack:
        yield lambda port, **options: stack.enter_context(contextlib.closing(Raw(port, **options)))


@pytest.fixture
def native(door):
    with Discovery(door.native_url) as discovery:
        yield discovery


@pytest.fixture
def name():
    return f"orders-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def me(name):
    return Registration(service_id=name, host="127.0.0.1", port=8001)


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


# Tokens

ROLES = ("read", "register", "admin")


@pytest.fixture(scope="module")
def guarded():
    with Door(env={f"DISCOVERY_SERVER_{role.upper()}_TOKEN": f"{role}-secret" for role in ROLES}) as door:
        yield door


def as_admin(door, method, path, **options):
    reply = call_http(door.port, method, path, headers={"Authorization": "Bearer admin-secret"}, **options)
    reply.raise_for_status()
    return reply.json()


@pytest.mark.parametrize("role", [None, "wrong", *ROLES])
def test_each_role_may_do_only_its_share(guarded, raw, name, role):
    token = role and f"{role}-secret"
    client, owner = raw(guarded.nacos_port, token=token), raw(guarded.nacos_port, token="admin-secret")
    owner.register(name, 8001)
    instance = {"ip": "127.0.0.1", "port": 8002}
    about = {"serviceName": name, **instance}

    def grpc_allows(kind, **body):
        return client.ask(kind, serviceName=name, **{"dataId": name, **body})["errorCode"] != 403

    def http_allows(route, **params):
        status = guarded.call(
            *route.split(), accessToken=token, **{**about, "dataId": name, **params}
        ).status_code
        assert status in (200, 403, 404)
        return status != 403

    outcomes = {
        "read": [
            grpc_allows("ServiceQueryRequest"),
            grpc_allows("ServiceListRequest"),
            grpc_allows("SubscribeServiceRequest", subscribe=True),
            grpc_allows("ConfigQueryRequest"),
            grpc_allows("ConfigBatchListenRequest", configListenContexts=[{"dataId": name}]),
            *map(http_allows, ["GET /v1/ns/instance/list", "GET /v1/ns/instance", "GET /v1/ns/service/list"]),
            http_allows("GET /v1/cs/configs"),
            guarded.call("POST", "/v1/auth/users/login", data={"username": "any", "password": token}).ok,
        ],
        "register": [
            grpc_allows("InstanceRequest", type="registerInstance", instance=instance),
            grpc_allows("InstanceRequest", type="deregisterInstance", instance=instance),
            grpc_allows("BatchInstanceRequest", type="batchRegisterInstance", instances=[]),
            grpc_allows("PersistentInstanceRequest", type="deregisterInstance", instance=instance),
            grpc_allows("ConfigPublishRequest", group="mapping", content="app"),
            *map(http_allows, ["POST /v1/ns/instance", "PUT /v1/ns/instance/beat", "DELETE /v1/ns/instance"]),
        ],
        "admin": [
            grpc_allows("ConfigPublishRequest", content="x"),
            grpc_allows("ConfigRemoveRequest"),
            http_allows("POST /v1/cs/configs", content="x"),
            http_allows("DELETE /v1/cs/configs"),
            http_allows("PUT /v1/ns/instance", port=8001, enabled="false"),
        ],
    }
    allowed = ROLES[: ROLES.index(role) + 1] if role in ROLES else ()
    assert outcomes == {needed: [needed in allowed] * len(each) for needed, each in outcomes.items()}


def test_a_limited_token_and_its_revocation(guarded, me, name):
    grant = {"name": name, "role": "register", "namespaces": ["public"], "services": [f"{name}*"]}
    login = {"username": "app", "password": as_admin(guarded, "POST", "/v1/tokens", json=grant)["token"]}
    with Discovery(guarded.url, **login) as app, Discovery(guarded.url, token="admin-secret") as admin:
        admin.registry.register(other := me.replace(service_id="other"))
        app.registry.register(me)
        assert app.client.get_services() == [name]
        with (
            NacosConfig(guarded.url, **login) as config,
            Discovery(guarded.url, namespace="b", **login) as away,
        ):
            assert config.get(f"{name}.yaml") is None
            for refused in (
                lambda: app.registry.register(other),
                lambda: app.client.get_instances("other"),
                lambda: away.registry.register(me),
                lambda: config.get("other.yaml"),
                lambda: config.listen("other.yaml", print),
            ):
                with pytest.raises(AuthError):
                    refused()
        as_admin(guarded, "DELETE", f"/v1/tokens/{name}")
        wait_until(lambda: not admin.client.get_instances(name))


def test_tls_on_both_ports(tmp_path, me):
    authority, stranger = trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    stranger.cert_pem.write_to_path(other_ca := str(tmp_path / "other.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := str(tmp_path / "own.pem")
    )
    with Door("--tls-cert", pem, "--tls-client-ca", ca) as door:
        with Discovery(door.url, ca_file=ca, cert_file=pem, username="a", password="b", timeout=20) as client:
            client.registry.register_all(me.replace(port=port) for port in range(1, 1001))
            assert len(client.client.get_instances(me.service_id)) == 1000
        for settings in ({}, {"ca_file": ca}, {"ca_file": other_ca, "cert_file": pem}):
            with Discovery(door.url, **settings) as client, pytest.raises(RegistryUnavailableError):
                client.client.get_services()


# Restarts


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
