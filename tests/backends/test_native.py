import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from discovery import ClosedError, Discovery, Registration, ValidationError
from discovery.backends.native import Check, NativeRegistration
from discovery.protocol import MAX_BATCH
from discovery.testing.contract import BackendContract
from tests.server.support import Http, Socket, sdk, unique
from tests.support import free_port, wait_until
from tests.support.registries.native import Server


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


class TestNative(BackendContract):
    @pytest.fixture
    def url(self, server):
        return server.url


def entry(name, port=1, **fields):
    return Registration(service_id=name, host="127.0.0.1", port=port, **fields)


def test_concurrent_callers_each_get_their_own_reply(server):
    name = unique()

    def register_and_read(port):
        app.registry.register(entry(f"{name}-{port}", port))
        return [instance.port for instance in app.backend.get_instances(f"{name}-{port}")]

    with sdk(server, timeout=20) as app, ThreadPoolExecutor(64) as pool:
        assert list(pool.map(register_and_read, range(1, 1001))) == [[port] for port in range(1, 1001)]


def test_a_client_reads_its_own_writes(server):
    name = unique()
    with sdk(server) as app:
        for port in range(1, 101):
            assert len(app.client.get_instances(name)) == port - 1
            app.registry.register(entry(name, port))


@pytest.mark.parametrize(("count", "padding"), [(MAX_BATCH + 1, 0), (300, 60_000)], ids=["many", "large"])
def test_a_batch_past_the_limits_of_one_request(server, count, padding):
    name = unique()
    with sdk(server, timeout=30) as app:
        app.registry.register_all(entry(name, n + 1, metadata={"pad": "x" * padding}) for n in range(count))
        assert len(app.backend.get_instances(name)) == count


def test_clients_spread_over_servers_and_fail_over(server):
    name = unique()
    with Server() as other, contextlib.ExitStack() as stack:
        url = f"{server.url},127.0.0.1:{other.port},127.0.0.1:{free_port()}"
        for port in range(1, 51):
            stack.enter_context(Discovery(url, timeout=20)).registry.register(entry(name, port))
        assert 0 < len(Http(server).statuses(name)) < 50
        other.kill()
        wait_until(lambda: len(Http(server).statuses(name)) == 50)


def test_a_frozen_server_is_noticed_holds_up_no_close_and_loses_nobody():
    name = unique()
    with Server() as server, sdk(server, timeout=0.5) as app, Socket(server) as patient:
        wait_until(lambda: app.registry.register(entry(name)) or not app.client.snapshot(name).stale)
        patient.do("subscribe", service=name)
        server.freeze()
        with ThreadPoolExecutor() as pool, sdk(server, timeout=60) as waiting:
            call = pool.submit(waiting.client.get_services)
            wait_until(lambda: app.client.snapshot(name).stale)
            wait_until(lambda: "cannot reach" in str(app.client.error) or "in time" in str(app.client.error))
        assert isinstance(call.exception(), ClosedError)
        server.thaw()
        wait_until(lambda: not app.client.snapshot(name).stale)
        patient.do("list")
        assert [len(push["changed"]) for push in patient.pushes] == [1]


def test_under_gevent_and_with_a_proxy_in_the_environment(server, spawn):
    script = f"""
from gevent import monkey; monkey.patch_all()
import gevent
from discovery import Discovery, Registration
with Discovery({server.url!r}, timeout=20) as app:
    app.client.get_instances("green")
    pad = {{"pad": "x" * 50_000}}
    entries = [Registration(service_id="green", host="h", port=n + 1, metadata=pad) for n in range(200)]
    gevent.joinall([gevent.spawn(app.registry.register, each) for each in entries], raise_error=True)
    assert len(app.client.get_instances("green")) == 200
"""
    proxy = f"http://127.0.0.1:{free_port()}"
    process = spawn(
        sys.executable, "-c", script, env={"http_proxy": proxy, "all_proxy": proxy, "no_proxy": ""}
    )
    assert (process.wait(60), process.output) == (0, "")


def test_a_check_needs_a_persistent_instance_and_sound_values():
    with pytest.raises(ValidationError, match="persistent"):
        NativeRegistration(service_id="db", host="h", port=1, check=Check())
    with pytest.raises(ValidationError, match="interval"):
        NativeRegistration(service_id="db", host="h", port=1, persistent=True, check=Check(interval=0))
