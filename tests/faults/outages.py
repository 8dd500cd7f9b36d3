"""What must hold on every registry when a provider or the registry itself dies, freezes or forgets."""

import contextlib
import signal
import sys
import threading
import time

import pytest

from discovery import Discovery, DiscoveryError, Registration, Status
from discovery.integrations.requests import LoadBalancedSession
from tests.support import free_port, wait_until
from tests.support.registries import real_registry
from tests.support.rolling import rolling_restart

PROVIDER = """
import http.server, sys
from discovery import Discovery, Registration

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *args):
        pass

url, name, port = sys.argv[1:]
server = http.server.HTTPServer(("127.0.0.1", int(port)), Handler)
me = Registration(service_id=name, host="127.0.0.1", port=int(port), weight=2, metadata={"app.zone": "a"})
Discovery(url).registry.register(me)
server.serve_forever()
"""

CALLER = """
import sys
from discovery import Discovery
from discovery.integrations.requests import LoadBalancedSession

print("answered", LoadBalancedSession(Discovery(sys.argv[1])).get(f"http://{sys.argv[2]}/").status_code)
"""


def ports(snapshot):
    return {instance.port for instance in snapshot.instances}


class Outages:
    """Subclass as `Test...` with a `scheme`. The bounds leave room for a busy machine."""

    scheme = None
    crash_seconds = 30
    app_settings = {}

    @pytest.fixture(scope="class")
    @classmethod
    def shared_server(cls):
        with real_registry(cls.scheme) as server:
            yield server

    @pytest.fixture
    def server(self, shared_server):
        if not shared_server.process:
            shared_server.start_empty()
        yield shared_server
        if shared_server.process:
            shared_server.thaw()

    @pytest.fixture
    def start_providers(self, server, name, spawn):
        def start(count):
            wanted = [free_port() for _ in range(count)]
            return {port: spawn(sys.executable, "-c", PROVIDER, server.url, name, port) for port in wanted}

        return start

    def test_a_crash_costs_no_call_and_is_noticed(self, server, name, start_providers):
        providers = start_providers(2)
        victim, survivor = providers
        with Discovery(server.url) as caller, LoadBalancedSession(caller) as session:
            wait_until(lambda: ports(caller.client.snapshot(name)) == providers.keys(), 60)
            providers[victim].signal(signal.SIGKILL)
            providers[victim].wait()
            assert {session.get(f"http://{name}/").status_code for _ in range(50)} == {204}
            if self.crash_seconds:
                wait_until(lambda: ports(caller.client.snapshot(name)) == {survivor}, self.crash_seconds)

    def test_a_rolling_restart_costs_no_post_with_retries_off(self, server, name):
        outcome = rolling_restart(server.url, name=name, replicas=1, env=self.app_settings)
        assert (outcome.failures, outcome.flaps, outcome.exit_statuses) == ([], 0, [0])

    def test_an_outage_that_loses_all_data(self, server, name, start_providers, spawn):
        providers = start_providers(3)
        victim, *live = providers
        seen = []
        with Discovery(server.url, hold_back=10) as caller, LoadBalancedSession(caller) as session:
            wait_until(lambda: ports(caller.client.snapshot(name)) == providers.keys(), 60)
            with Discovery(server.url) as earlier_process:
                assert ports(earlier_process.client.snapshot(name)) == providers.keys()
            caller.client.subscribe(name, seen.append)
            records = {each for each in caller.client.get_instances(name) if each.port in live}

            server.kill()
            providers[victim].signal(signal.SIGKILL)
            wait_until(lambda: caller.client.snapshot(name).stale)
            assert {session.get(f"http://{name}/").status_code for _ in range(50)} == {204}
            spawn(sys.executable, "-c", CALLER, server.url, name).wait_for_output("answered 204")

            server.start_empty()
            with Discovery(server.url, disk_cache=False) as newcomer:
                wait_until(lambda: set(newcomer.backend.get_instances(name)) == records, 10)
            wait_until(lambda: ports(seen[-1]) == set(live) and not seen[-1].stale, 25)
        assert all(ports(snapshot) >= set(live) for snapshot in seen)

    def test_a_frozen_registry_blocks_nothing_for_long(self, server, name):
        threads = set(threading.enumerate())
        me = Registration(service_id=name, host="127.0.0.1", port=8001)
        with Discovery(server.url, timeout=2) as discovery:
            wait_until(lambda: discovery.registry.register(me) is None)
            wait_until(lambda: discovery.client.get_instances(name))
            server.freeze()
            with takes_under(0.5):
                assert discovery.choose(name).port == 8001
            for call in (
                lambda: discovery.registry.register(me.replace(port=8002)),
                lambda: discovery.registry.set_status(me, Status.OUT_OF_SERVICE),
                lambda: discovery.client.get_instances("another"),
            ):
                with takes_under(5), pytest.raises(DiscoveryError):
                    call()
            assert discovery.choose(name).port == 8001
            with takes_under(5):
                discovery.close()
        wait_until(lambda: set(threading.enumerate()) <= threads, 1, "the threads to end")

    def test_a_long_freeze_loses_no_live_instance(self, server, name, start_providers):
        """Long enough for sessions, pings and health checks to lapse."""
        providers = start_providers(2)
        seen = []
        with Discovery(server.url) as caller:
            wait_until(lambda: ports(caller.client.snapshot(name)) == providers.keys(), 60)
            caller.client.subscribe(name, seen.append)
            server.freeze()
            frozen_at = time.monotonic()
            wait_until(lambda: seen and seen[-1].stale and time.monotonic() > frozen_at + 15, 60)
            server.thaw()
            wait_until(lambda: not seen[-1].stale, 60)
            # A change made now arrives after whatever the thaw set off.
            providers |= start_providers(1)
            wait_until(lambda: ports(seen[-1]) == providers.keys(), 60)
        assert all(len(snapshot.instances) >= 2 for snapshot in seen)

    def test_proxies_in_the_environment_are_ignored(self, server, name, monkeypatch):
        for variable in ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{free_port()}")
        monkeypatch.setenv("no_proxy", "")
        with Discovery(server.url) as discovery:
            discovery.registry.register(Registration(service_id=name, host="127.0.0.1", port=8001))
            wait_until(lambda: discovery.client.get_instances(name))


@contextlib.contextmanager
def takes_under(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds
