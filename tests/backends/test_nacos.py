"""The backend against a Nacos server. What only our own door does is in tests/server."""

import contextlib
import os
import signal
import socket
import sys

import pytest
import requests

from discovery import (
    AuthError,
    ConfigurationError,
    Discovery,
    RegistryUnavailableError,
    Status,
    ValidationError,
)
from discovery.backends.nacos import NacosConfig, NacosRegistration
from discovery.testing.contract import BackendContract
from tests.support import free_port, wait_until
from tests.support.registries.nacos import Server


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.fixture
def url(server):
    return server.url


class TestContract(BackendContract):
    stores_drains = False


@pytest.fixture
def connect(url):
    with contextlib.ExitStack() as stack:
        yield lambda query="", **settings: stack.enter_context(Discovery(url + query, **settings))


def listed(discovery, name):
    """What the server answers now. Nacos' own keeps its answer until it next pushes."""
    return sorted(discovery.backend.get_instances(name), key=lambda instance: instance.port)


def http(server, method, path, **params):
    with requests.Session() as session:
        session.trust_env = False
        reply = session.request(
            method, f"http://127.0.0.1:{server.port}/nacos/v1{path}", params=params, timeout=10
        )
    reply.raise_for_status()
    return reply


def test_groups(connect, me):
    grouped = me.replace(service_id=f"shop@@{me.service_id}")
    connect().registry.register(grouped)
    assert listed(connect(), grouped.service_id) == [grouped.to_instance()]
    assert listed(connect(), me.service_id) == []
    assert listed(connect("?group=shop"), me.service_id) == [me.to_instance()]
    assert grouped.service_id in connect("?other_groups=shop,x").client.get_services()


def test_clusters(connect, me):
    connect("?cluster=east").registry.register(me)
    west = NacosRegistration(service_id=me.service_id, host="127.0.0.1", port=8002, cluster="west")
    connect().registry.register(west)
    assert [each.metadata["nacos.cluster"] for each in listed(connect(), me.service_id)] == ["east", "west"]
    assert listed(connect("?clusters=west,north"), me.service_id) == [west.to_instance()]


def test_a_registrations_own_cluster_outranks_the_urls(connect, me):
    east = NacosRegistration(service_id=me.service_id, host="127.0.0.1", port=8001, cluster="east")
    moved = east.replace(cluster="DEFAULT")
    connect("?cluster=west").registry.register(moved)
    assert listed(connect("?clusters=DEFAULT"), me.service_id) == [me.to_instance()]


@pytest.mark.parametrize("fields", [{"cluster": 5}, {"cluster": "a b"}, {"persistent": "false"}])
def test_a_bad_registration_is_refused_by_name(fields):
    with pytest.raises(ValidationError, match=next(iter(fields))):
        NacosRegistration(service_id="orders", host="127.0.0.1", port=8001, **fields)


def test_a_persistent_instance_that_moves_leaves_nothing_behind(server, connect, me):
    def ports():
        hosts = http(server, "GET", "/ns/instance/list", serviceName=me.service_id).json()["hosts"]
        return [host["port"] for host in hosts]

    database = NacosRegistration(
        service_id=me.service_id, instance_id="db", host="127.0.0.1", port=8001, persistent=True
    )
    owner = connect()
    for port in (8001, 8002):
        owner.registry.register(database.replace(port=port))
        wait_until(lambda port=port: ports() == [port])
    owner.registry.deregister(database)
    wait_until(lambda: not ports())


def test_a_persistent_instance_outlives_its_process(server, connect, me):
    port = server.port  # one that is open, since Nacos checks it
    database = NacosRegistration(
        service_id=me.service_id, host="127.0.0.1", port=port, persistent=True, weight=2
    )
    with connect() as owner:
        owner.registry.register(database)
    other = connect()
    wait_until(lambda: listed(other, me.service_id) == [database.to_instance()])
    other.registry.deregister(database)
    wait_until(lambda: not listed(other, me.service_id))


def test_a_weight_goes_back_to_one_and_an_instance_moves(connect, me):
    discovery, me = connect(), me.replace(instance_id="a")
    for each in (me.replace(weight=0.1), me, me, me.replace(port=8002)):
        discovery.registry.register(each)
        wait_until(lambda each=each: listed(discovery, me.service_id) == [each.to_instance()])


def test_a_batch_leaves_whole(connect, me):
    discovery = connect()
    batch = [me.replace(port=port, metadata={"pad": "x" * 500}) for port in range(8000, 8500)]
    batch += [me.replace(service_id=f"{me.service_id}-{number}") for number in range(120)]
    discovery.backend.register_all(batch)
    assert len(listed(discovery, me.service_id)) == 500
    assert listed(discovery, batch[-1].service_id)
    discovery.backend.deregister_all(batch)
    wait_until(lambda: not listed(discovery, me.service_id) + listed(discovery, batch[-1].service_id))


def test_nacos_own_clients_do_not_choose_an_instance_that_is_out_of_service(server, connect, me):
    discovery = connect()
    discovery.registry.register(me)
    discovery.registry.set_status(me, Status.OUT_OF_SERVICE)
    [host] = http(server, "GET", "/ns/instance/list", serviceName=me.service_id).json()["hosts"]
    assert host["weight"] == 0


def test_other_tools_records(server, connect, me):
    about = {"serviceName": me.service_id, "ip": "127.0.0.1"}
    http(server, "POST", "/ns/instance", port=8001, metadata='{"secure":"true","zone":"a"}', **about)
    http(server, "POST", "/ns/instance", port=8002, metadata='{"discovery.status":"odd"}', **about)
    consumer = connect()
    expected = me.replace(secure=True, metadata={"zone": "a"}).to_instance()
    assert list(consumer.client.get_instances(me.service_id)) == [expected]
    http(
        server, "PUT", "/ns/instance", port=8001, enabled="false", **about
    )  # as the console's "offline" does
    wait_until(lambda: not consumer.client.get_instances(me.service_id))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"metadata": {"secure": "true"}}, "secure"),
        ({"metadata": {"nacos.cluster": "a b"}}, "cluster"),
        ({"metadata": {"k": "x" * 1000}}, "1024"),
        ({"service_id": "a@@b@@c"}, "service_id"),
        ({"service_id": "DEFAULT_GROUP@@a"}, "default group"),
    ],
)
def test_what_nacos_cannot_store_is_refused_at_once(me, fields, named):
    with Discovery(f"nacos://127.0.0.1:{free_port(also=[1000])}") as discovery:  # noqa: SIM117
        with pytest.raises(ValidationError, match=named):
            discovery.registry.register(me.replace(**fields))


@pytest.mark.parametrize(
    "tail",
    [
        ":65000",
        "?group=a b",
        "?cluster=a.b",
        "?grop=a",
        "?namespace=a.b",
        "?clusters=a,%20b",
        "?other_groups=a,%20b",
    ],
)
def test_a_bad_url(tail):
    with pytest.raises(ConfigurationError):
        Discovery(f"nacos://127.0.0.1{tail}")


def test_dead_and_silent_servers_in_the_list_are_passed_over(server, me, monkeypatch):
    dead, silent = free_port(also=[1000]), free_port(also=[1000])
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{dead}")
    monkeypatch.setattr("random.randrange", lambda count: 0)
    hosts = ",".join(f"127.0.0.1:{port}" for port in (dead, silent, server.port))
    with socket.create_server(("127.0.0.1", silent + 1000)), Discovery(f"nacos://{hosts}") as discovery:
        discovery.registry.register(me)
        assert listed(discovery, me.service_id) == [me.to_instance()]


def test_a_port_that_is_not_grpc(server, connect):
    with pytest.raises(RegistryUnavailableError, match=f"gRPC at 127.0.0.1:{server.port}"):
        connect("?grpc_offset=0").client.get_services()


_FORKING_APP = """
import os, sys, time
from discovery import Discovery, Registration

discovery = Discovery(sys.argv[1])
discovery.registry.register(Registration(service_id=sys.argv[2], host="127.0.0.1", port=8001))
assert discovery.client.get_instances(sys.argv[2])
if os.fork() == 0:
    assert discovery.backend.get_instances(sys.argv[2])
    print("child is up")
time.sleep(120)
"""


@pytest.mark.parametrize(
    "prelude", ["", "import gevent.monkey; gevent.monkey.patch_all()"], ids=["threads", "gevent"]
)
def test_a_child_does_not_keep_its_dead_parent_listed(url, connect, spawn, me, prelude):
    parent = spawn(sys.executable, "-c", prelude + _FORKING_APP, url, me.service_id)
    parent.wait_for_output("child is up")
    consumer = connect()
    assert listed(consumer, me.service_id)
    parent.signal(signal.SIGKILL)
    wait_until(lambda: not listed(consumer, me.service_id))
    assert "Traceback" not in parent.output


def test_login_and_a_token_that_expires(me, caplog):
    with Server(password="p@ss w+rd&") as server:
        for settings in ({}, {"username": "nacos", "password": "wrong-secret"}):
            with Discovery(f"nacos://127.0.0.1:{server.port}", **settings) as stranger:
                with pytest.raises(AuthError) as refusal:
                    stranger.registry.register(me)
                assert "wrong-secret" not in str(refusal.value) + caplog.text
        with Discovery(server.url, timeout=20) as discovery:
            discovery.registry.register(me)
            session = discovery.backend._session
            with Discovery(
                f"nacos://127.0.0.1:{server.port}", token=session.token(session.deadline())
            ) as fixed:

                def has_expired():
                    assert listed(discovery, me.service_id)
                    try:
                        return not listed(fixed, me.service_id)
                    except AuthError:
                        return True

                wait_until(has_expired, 30)
            assert listed(discovery, me.service_id)


def test_configuration(url, me):
    name, seen = f"{me.service_id}.yaml", []
    with NacosConfig(url) as config, NacosConfig(url, namespace="staging") as staging:
        assert config.get(name) is None
        with config.listen(name, lambda entry: seen.append(entry and entry.content)):
            assert not config.publish(name, "a: 0", if_md5="not-there")
            assert wait_until(lambda: seen) == [None]
            assert config.publish(name, "a: é", type="yaml", if_md5="")
            first = wait_until(lambda: config.get(name))
            assert (first.content, first.type, first.group) == ("a: é", "yaml", "DEFAULT_GROUP")
            assert staging.get(name) is None
            assert config.get(name, group="other") is None
            wait_until(lambda: seen[-1] == "a: é")
            assert config.publish(name, "a: 2", if_md5=first.md5)
            wait_until(lambda: seen[-1] == "a: 2")
            assert not config.publish(name, "a: 3", if_md5=first.md5)
            config.remove(name)
            wait_until(lambda: seen[-1] is None)
        assert seen == [None, "a: é", "a: 2", None]
        for data_id, content in (("a b", "x"), ("a", " "), ("a", "\ud800")):
            with pytest.raises(ValidationError):
                config.publish(data_id, content)


def test_a_listener_that_would_never_run_is_refused(url):
    async def never_awaited(entry):
        pass

    with NacosConfig(url) as config:
        for listener in (never_awaited, "DEFAULT_GROUP"):
            with pytest.raises(ValidationError, match="listener"):
                config.listen("app", listener)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_listener_goes_on_in_a_forked_child(url, me):
    seen = []
    with (
        NacosConfig(url) as config,
        config.listen(me.service_id, lambda entry: seen.append(entry and entry.content)),
    ):
        wait_until(lambda: seen)
        if (child := os.fork()) == 0:
            try:
                config.publish(me.service_id, "from the child")
                wait_until(lambda: seen == [None, "from the child"])
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        wait_until(lambda: seen == [None, "from the child"])


def test_everything_is_replayed_after_a_restart(me):
    snapshots, contents = [], []
    with Server() as server, Discovery(server.url) as provider, Discovery(server.url) as consumer:
        with NacosConfig(server.url) as config:
            provider.registry.register(me)
            consumer.client.subscribe(me.service_id, snapshots.append)
            config.listen("app", lambda entry: contents.append(entry and entry.content))
            server.kill()
            wait_until(lambda: snapshots and snapshots[-1].stale)
            server.start_empty()
            wait_until(lambda: not snapshots[-1].stale)
            wait_until(lambda: config.publish("app", "after"))
            wait_until(lambda: contents == [None, "after"])
        assert all(snapshot.instances == (me.to_instance(),) for snapshot in snapshots)
