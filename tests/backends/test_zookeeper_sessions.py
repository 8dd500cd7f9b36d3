"""Sessions, lost connections, logins and process models."""

import contextlib
import logging
import socket
import struct
import sys
import threading
import time

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from kazoo.exceptions import NoAuthError
from kazoo.protocol.serialization import Close, Connect
from kazoo.security import make_digest_acl

from discovery import AuthError, Discovery, RegistryUnavailableError
from tests.support import free_port, wait_until
from tests.support.registries import real_registry, zookeeper


@pytest.fixture(scope="module")
def server():
    with real_registry("zookeeper") as server:
        yield server


@pytest.fixture
def zk(server):
    with server.client() as client:
        yield client


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as stack:
        yield lambda url=server.url, **more: stack.enter_context(Discovery(url, disk_cache=False, **more))


def owner(zk, registration):
    stat = zk.exists("/services/{}/{}".format(*registration.key))
    return stat and stat.ephemeralOwner


def follow(discovery, registration):
    """The snapshots of the registration's service, from the first that lists it."""
    wait_until(lambda: discovery.client.get_instances(registration.service_id))
    seen = []
    discovery.client.subscribe(registration.service_id, seen.append)
    return wait_until(lambda: seen)


def end_session(server, session_id, password):
    """Take it over and close it in one write: a kazoo client would lose the race with its owner."""
    messages = (
        Connect(0, 0, 10_000, session_id, password, False).serialize(),
        struct.pack("!ii", 1, Close.type),
    )
    with (
        socket.create_connection(("127.0.0.1", server.port), 30) as link,
        contextlib.suppress(ConnectionError),
    ):
        link.sendall(b"".join(len(each).to_bytes(4) + each for each in messages))
        while link.recv(4096):
            pass


def test_an_expired_session_is_replaced(server, zk, connect, me):
    provider = connect()
    provider.registry.register(me)
    seen = follow(provider, me)
    session = provider.backend._link.open().session
    wait_until(lambda: end_session(server, *session) or owner(zk, me) != session[0])
    wait_until(lambda: owner(zk, me) not in (None, session[0]))
    connect().registry.register(me.replace(port=8002))
    wait_until(lambda: len(seen[-1].instances) == 2 and not seen[-1].stale)


def test_a_restart_with_its_data_keeps_the_session(server, connect, me):
    provider = connect(f"{server.url}?session_timeout=60")
    provider.registry.register(me)
    seen = follow(connect(), me)
    with server.client() as zk:
        before = owner(zk, me)
    server.kill()
    wait_until(lambda: seen[-1].stale)
    server.start()
    wait_until(lambda: provider.registry.is_registered(me) and not seen[-1].stale)
    with server.client() as zk:
        assert owner(zk, me) == before
    assert all(snapshot.instances for snapshot in seen)


def test_a_server_that_returns_empty_is_filled_again(server, connect, me):
    provider = connect()
    for weight in range(20):  # a server refuses a client that has seen more changes than it has
        provider.registry.register(me.replace(weight=weight))
    seen = follow(connect(), me)
    server.kill()
    server.start_empty()
    wait_until(lambda: connect().backend.get_instances(me.service_id))
    wait_until(lambda: not seen[-1].stale)
    assert all(snapshot.instances for snapshot in seen)


def test_a_successor_takes_the_node_over_and_keeps_it(zk, connect, me):
    old, new = connect(), connect()
    old.registry.register(me)
    seen = follow(connect(), me)
    new.registry.register(me.replace(weight=2))
    successor = owner(zk, me)
    assert not list(old.backend.renew([me]))
    old.close()
    assert owner(zk, me) == successor
    wait_until(lambda: [instance.weight for instance in seen[-1].instances] == [2])
    assert all(snapshot.instances for snapshot in seen)


def test_a_node_that_vanishes_comes_back(zk, connect, me):
    provider = connect()
    provider.registry.register(me)
    assert not list(provider.backend.renew([me]))
    zk.delete(f"/services/{me.service_id}", recursive=True)
    wait_until(lambda: owner(zk, me))


def test_a_silent_and_a_dead_host_leave_time_for_the_live_one(server, connect, me):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hosts = [f"127.0.0.1:{port}" for port in (silent.getsockname()[1], free_port(), server.port)]
        for _ in range(4):  # the order is random
            assert connect(f"zookeeper://{','.join(hosts)}").backend.get_instances(me.service_id) == []


def test_a_frozen_server_holds_up_no_call_and_no_close(server, connect, me):
    before = set(threading.enumerate())
    provider = connect(timeout=1)
    wait_until(lambda: provider.registry.register(me) is None)
    seen = follow(provider, me)
    server.freeze()
    try:
        started = time.monotonic()
        large = [me.replace(port=port, metadata={"a": "x" * 30_000}) for port in range(1, 500)]
        with pytest.raises(RegistryUnavailableError):
            provider.registry.register_all(large)  # more than the socket's buffers take
        wait_until(lambda: seen[-1].stale)
        provider.close()
        assert time.monotonic() - started < 10
        wait_until(lambda: set(threading.enumerate()) <= before, 5, "threads to end")
    finally:
        server.thaw()


def test_an_unreachable_server_is_named_without_noise(connect, caplog):
    url = f"zookeeper://127.0.0.1:{free_port()}"
    with pytest.raises(RegistryUnavailableError, match=f"{url}.*refused"):
        connect(url).client.get_services()
    assert not caplog.records


def test_digest_credentials_keep_others_out(server, zk, connect, me, caplog):
    caplog.set_level(logging.DEBUG)
    url = f"{server.url}/{me.service_id}"
    login = {"username": "app", "password": "p@ss:w/rd"}
    provider = connect(url, **login)
    provider.registry.register(me)
    assert connect(url.replace("//", "//app:p%40ss%3Aw%2Frd@")).client.get_instances(me.service_id)
    provider.backend.set_drained(*me.key, True)
    assert not connect(url, **login).client.get_instances(me.service_id)
    for stranger in (connect(url), connect(url, username="app", password="wrong")):
        with pytest.raises(AuthError):
            stranger.client.get_instances(me.service_id)
        with pytest.raises(AuthError):
            stranger.registry.register(me.replace(port=8002))
    with pytest.raises(NoAuthError):
        zk.get_children(f"/{me.service_id}/services-drained-v1/{me.service_id}")
    assert "p@ss" not in caplog.text


def test_readable_entries_can_be_read_and_not_changed(server, connect, me):
    url = f"{server.url}/{me.service_id}"
    connect(f"{url}?acl=readable", username="app", password="secret").registry.register(me)
    stranger = connect(url)
    assert stranger.client.get_instances(me.service_id)
    with pytest.raises(AuthError):
        stranger.registry.register(me.replace(weight=2))
    with pytest.raises(AuthError):
        stranger.backend.set_drained(*me.key, True)


def test_a_protected_root_has_protected_drains(server, zk, connect, me):
    connect(f"{server.url}?root=/{me.service_id}", username="app", password="secret").registry.register(me)
    with pytest.raises(NoAuthError):
        zk.create(f"/{me.service_id}-drained-v1/{me.service_id}")


def test_a_drain_never_copies_an_acl_that_it_cannot_see(zk, connect, me):
    acl = [make_digest_acl("app", "secret", read=True, write=True, create=True, delete=True)]
    zk.ensure_path("/services")
    zk.create(f"/services/{me.service_id}", acl=acl)
    provider = connect(username="app", password="secret")
    provider.registry.register(me)
    with pytest.raises(AuthError, match="ADMIN"):
        provider.backend.set_drained(*me.key, True)
    assert provider.client.get_instances(me.service_id)


def test_a_private_entry_or_drain_does_not_break_an_open_service(connect, me):
    connect().registry.register_all([me, drained := me.replace(port=8002)])
    operator = connect(username="app", password="secret")
    operator.registry.register(me.replace(port=8003))
    operator.backend.set_drained(*drained.key, True)
    assert list(connect().client.get_instances(me.service_id)) == [me.to_instance()]


class Member(zookeeper.Server):
    port_offsets = (1, 2)

    def configuration(self):
        (self.folder / "myid").write_text(str(self.ensemble.index(self)))
        peers = {f"server.{n}": f"127.0.0.1:{m.port + 1}:{m.port + 2}" for n, m in enumerate(self.ensemble)}
        return super().configuration() | peers | {"initLimit": 80, "syncLimit": 40}


def test_losing_a_member_of_an_ensemble_loses_no_entry(connect, me):
    with contextlib.ExitStack() as stack:
        ensemble = [Member() for _ in range(3)]
        for member in ensemble:
            stack.callback(member.close)
            member.ensemble = ensemble
            member.process = member.launch()
        for member in ensemble:
            member.wait_until_ready()
        url = f"zookeeper://{','.join(f'127.0.0.1:{member.port}' for member in ensemble)}?session_timeout=60"
        provider, consumer = stack.enter_context(connect(url)), stack.enter_context(connect(url, hold_back=0))
        wait_until(lambda: provider.registry.register(me) is None)
        seen = follow(consumer, me)
        connection = provider.backend._link.open()
        port = connection.transport._stream.socket.getpeername()[1]
        next(member for member in ensemble if member.port == port).kill()
        wait_until(lambda: provider.registry.register(me.replace(port=8002)) is None, 60)
        wait_until(lambda: len(seen[-1].instances) == 2 and not seen[-1].stale, 60)
        assert provider.backend._link.open().session == connection.session
        assert all(snapshot.instances for snapshot in seen)


class TlsServer(zookeeper.Server):
    """It also listens on `port + 1`, for TLS with a client certificate."""

    port_offsets = (1,)

    def configuration(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.folder / "ca.pem")
        for name in ("server", "client"):
            issued = authority.issue_cert("127.0.0.1")
            key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
            (self.folder / f"{name}.pem").write_bytes(key + issued.cert_chain_pems[0].bytes())
        return super().configuration() | {
            "secureClientPort": self.port + 1,
            "secureClientPortAddress": "127.0.0.1",
            "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
            "ssl.keyStore.location": self.folder / "server.pem",
            "ssl.trustStore.location": self.folder / "ca.pem",
        }


def test_tls_checks_both_sides(connect, me):
    with TlsServer() as secure:
        secure.process.wait_for_port(secure.port + 1)
        url = f"zookeeper+tls://127.0.0.1:{secure.port + 1}"
        ca = {"ca_file": str(secure.folder / "ca.pem"), "timeout": 30}
        certificate = {"cert_file": str(secure.folder / "client.pem"), "timeout": 30}
        with connect(url, **ca | certificate) as trusted:
            trusted.registry.register_all(me.replace(port=port) for port in range(1, 501))
            assert len(trusted.client.get_instances(me.service_id)) == 500
        for client, problem in [
            (connect(url, **certificate), "certificate verify failed"),
            (connect(url.replace("127.0.0.1", "localhost"), **ca | certificate), "cannot connect"),
            (connect(url, **ca), "cannot connect"),
        ]:
            with pytest.raises(RegistryUnavailableError, match=problem):
                client.client.get_services()


PROGRAM = """
import sys
if sys.argv[3] == "gevent":
    import gevent.monkey
    gevent.monkey.patch_all()
import os, time
from discovery import Discovery, Registration
from discovery.testing.waiting import wait_until

url, name = sys.argv[1:3]
d = Discovery(url)
ports = lambda: sorted(instance.port for instance in d.client.get_instances(name))
seen = []
d.client.subscribe(name, seen.append)
d.registry.register(me := Registration(service_id=name, host="127.0.0.1", port=1))
wait_until(lambda: ports() == [1])
if (child := os.fork()) == 0:
    d.registry.register(me.replace(port=2))
    wait_until(lambda: ports() == [1, 2])
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
d.registry.register(me.replace(port=3))
wait_until(lambda: ports() == [1, 3])
assert not any(snapshot.stale for snapshot in seen)
print("READY")
time.sleep(60)
"""


@pytest.mark.parametrize("model", ["threads", "gevent"])
def test_a_child_leaves_its_parents_session_alone_and_a_crash_ends_it(server, connect, spawn, me, model):
    url = f"{server.url}?session_timeout=3"
    process = spawn(sys.executable, "-W", "ignore", "-c", PROGRAM, url, me.service_id, model)
    assert process.wait_for_output("READY").output == "READY\n"
    consumer = connect()
    assert len(consumer.client.get_instances(me.service_id)) == 2
    process.close()
    wait_until(lambda: not consumer.client.get_instances(me.service_id))
