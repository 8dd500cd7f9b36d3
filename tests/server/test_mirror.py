import signal

from discovery import Registration
from tests.server.support import Http, path, sdk
from tests.support import wait_until
from tests.support.registries import real_registry
from tests.support.registries.native import Server


def test_a_consul_fleet_is_followed_marked_and_governed(name):
    first = Registration(service_id=name, host="127.0.0.1", port=1, instance_id="1", metadata={"zone": "a"})
    later = first.replace(service_id=f"{name}-later", instance_id="2")
    with real_registry("consul") as source, sdk(source) as provider:
        provider.registry.register(first)
        with Server("--mirror", source.url) as server, sdk(server) as caller:
            http = Http(server)
            marked = first.to_instance().replace(metadata={"zone": "a", "discovery.source": source.url})
            assert caller.client.get_instances(name) == (marked,)
            assert http("GET", path(name))["sources"] == [source.url]
            http("POST", path(name, "1", "drain"))
            provider.registry.register_all([first.replace(weight=2), later])
            wait_until(lambda: caller.client.get_instances(later.service_id))
            assert http.statuses(name) == {"1": "OUT_OF_SERVICE"}
            provider.registry.deregister(first)
            wait_until(lambda: not http.statuses(name))

            source.kill()
            wait_until(lambda: http("GET", "/v1/summary")["mirrors"][0]["error"])
            assert http.statuses(later.service_id) == {"2": "UP"}
            server.process.signal(signal.SIGTERM)
            server.process.wait()
            server.kill()
            server.start()
            assert http.statuses(later.service_id) == {"2": "UP"}


def test_servers_that_mirror_each_other_keep_nothing_alive(name):
    one, other = Server(), Server()
    one.arguments, other.arguments = ("--mirror", other.url), ("--mirror", one.url)
    with one, other:
        with sdk(one) as provider:
            provider.registry.register(Registration(service_id=name, host="127.0.0.1", port=1))
            wait_until(lambda: Http(other).statuses(name))
        wait_until(lambda: not Http(one).statuses(name) and not Http(other).statuses(name))
