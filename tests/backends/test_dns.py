"""Against Consul's DNS port, and against a small server that answers as Kubernetes' does."""

import socketserver
import threading
import time

import dns.flags
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import pytest

from discovery import (
    ClosedError,
    ConfigurationError,
    Discovery,
    Registration,
    RegistryUnavailableError,
    Status,
)
from discovery.backends.dns import backend
from discovery.testing.contract import ReadOnlyContract
from tests.support import free_port, wait_until
from tests.support.namespaces import Namespace
from tests.support.registries import real_registry


def addresses(discovery, name):
    return sorted(instance.address for instance in discovery.client.get_instances(name))


@pytest.fixture(scope="module")
def consul():
    with real_registry("consul") as server:
        yield server


class TestConsulsDns(ReadOnlyContract):
    @pytest.fixture
    def url(self, consul):
        return f"dns://127.0.0.1:{consul.dns_port}/service.consul"

    @pytest.fixture
    def provider(self, consul):
        with Discovery(consul.url) as provider:
            yield provider

    @pytest.fixture
    def listed(self, provider):
        hosts = ["127.0.0.1", "127.0.0.2", "::1", "orders.example"]
        listed = [
            Registration(service_id="orders", host=host, port=8000 + number, weight=number)
            for number, host in enumerate(hosts, 1)
        ]
        provider.registry.register_all(listed)
        return listed

    def test_weights_and_whole_names(self, consumer, listed):
        for name in ("orders", "orders.service.consul", "orders.service.consul.", "_orders._tcp"):
            found = consumer.client.get_instances(name)
            assert {each.address: each.weight for each in found} == {me.address: me.weight for me in listed}

    def test_a_list_longer_than_a_datagram_is_whole(self, provider, consumer):
        ports = range(8001, 8041)
        provider.registry.register_all(
            Registration(service_id="many", host="127.0.0.1", port=n) for n in ports
        )
        assert addresses(consumer, "many") == [f"127.0.0.1:{port}" for port in ports]

    def test_changes_arrive(self, provider, consumer):
        me = Registration(service_id="later", host="127.0.0.1", port=8001)
        assert not addresses(consumer, "later")
        provider.registry.register(me)
        wait_until(lambda: addresses(consumer, "later"))
        assert consumer.client.get_services() == ["later"]
        provider.registry.set_status(me, Status.OUT_OF_SERVICE)
        wait_until(lambda: not addresses(consumer, "later"))

    def test_a_domain_that_the_server_cannot_resolve_is_an_error(self, consumer):
        with pytest.raises(RegistryUnavailableError, match=r"SERVFAIL|REFUSED"):
            consumer.client.get_instances("orders.example.")


class NameServer(socketserver.UDPServer):
    """`records` are lines of a zone file. `rcode` makes it fail, and `silent` makes it say nothing."""

    def __init__(self, *records, port=None):
        super().__init__(("127.0.0.1", port or free_port()), None)
        self.host = f"127.0.0.1:{self.server_address[1]}"
        self.records, self.rcode, self.silent, self.asked = list(records), None, False, []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def finish_request(self, request, sender):
        query = dns.message.from_wire(request[0])
        name, kind = query.question[0].name.to_text(), query.question[0].rdtype.name
        self.asked.append((name, kind, time.monotonic()))
        response = dns.message.make_response(query)
        rows = [line.split(maxsplit=3) for line in self.records]
        for owner, ttl, record_kind, data in rows:
            if owner == name and record_kind in (kind, "CNAME"):
                response.answer.append(dns.rrset.from_text(owner, int(ttl), "IN", record_kind, data))
                name = data if record_kind == "CNAME" else name
        response.set_rcode(self.rcode or (0 if any(row[0] == name for row in rows) else dns.rcode.NXDOMAIN))
        if not self.silent:
            request[1].sendto(response.to_wire(), sender)

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


HEADLESS = [
    "alias.shop.svc. 5 CNAME orders.shop.svc.",
    "orders.shop.svc. 5 A 10.0.0.1",
    "orders.shop.svc. 5 A 10.0.0.2",
    "orders.shop.svc. 5 AAAA fd00::3",
    "orders.shop.svc. 5 SRV 0 50 8080 pod-1.orders.shop.svc.",
    "orders.shop.svc. 5 SRV 0 50 9090 pod-1.orders.shop.svc.",
    "_http._tcp.orders.shop.svc. 5 SRV 0 100 8080 pod-1.orders.shop.svc.",
    "_metrics._tcp.orders.shop.svc. 5 SRV 0 100 9090 pod-1.orders.shop.svc.",
    "pod-1.orders.shop.svc. 5 A 10.0.0.1",
    "portless.shop.svc. 5 A 10.0.0.9",
]


@pytest.fixture
def server():
    with NameServer(*HEADLESS) as server:
        yield server


@pytest.mark.parametrize(
    ("query", "name", "expected"),
    [
        ("", "orders", ["10.0.0.1:8080"]),
        ("?port_name=metrics", "orders", ["10.0.0.1:9090"]),
        ("?port_name=admin", "orders", []),
        ("?port=81", "orders", ["10.0.0.1:81", "10.0.0.2:81", "[fd00::3]:81"]),
        ("?port=81&family=ipv6", "orders", ["[fd00::3]:81"]),
        ("?port=81&family=ipv4", "alias:82", ["10.0.0.1:82", "10.0.0.2:82"]),
        ("", "no..name", []),
        ("", "x" * 255, []),
    ],
)
def test_a_headless_service(server, query, name, expected):
    with Discovery(f"dns://{server.host}/other.svc,shop.svc{query}") as discovery:
        assert addresses(discovery, name) == expected


def test_addresses_with_no_port_say_what_is_missing(server, caplog):
    with Discovery(f"dns://{server.host}/shop.svc") as discovery:
        assert not addresses(discovery, "portless")
    assert "?port=" in caplog.text


def test_priority_and_weight(server):
    server.records += [
        "db. 5 SRV 5 1 1 gone.db.",
        "db. 5 SRV 10 60 2 host.db.",
        "db. 5 SRV 10 0 3 host.db.",
        "db. 5 SRV 20 0 4 host.db.",
        "db. 5 SRV 10 1 0 host.db.",
        "host.db. 5 A 10.0.0.5",
        "closed. 5 SRV 0 0 0 .",
    ]
    with Discovery(f"dns://{server.host}?secure=true") as discovery:
        found = {
            each.uri: (each.weight, each.status) for each in discovery.client.snapshot("db").all_instances
        }
        assert not addresses(discovery, "closed")
    assert found == {
        "https://10.0.0.5:2": (60, Status.UP),
        "https://10.0.0.5:3": (0.01, Status.UP),
        "https://10.0.0.5:4": (1, Status.OUT_OF_SERVICE),
    }


def test_a_name_is_asked_again_when_its_ttl_ends(server):
    server.records = ["web. 2 A 10.0.0.1"]
    with Discovery(f"dns://{server.host}?port=80&family=ipv4") as discovery:
        assert addresses(discovery, "web") == ["10.0.0.1:80"]
        server.records = ["web. 60 A 10.0.0.2"]
        wait_until(lambda: addresses(discovery, "web") == ["10.0.0.2:80"])
    (_, _, first), (_, _, second) = server.asked
    assert second - first >= 2


def test_a_failing_resolver_is_not_an_empty_answer(server):
    server.records = ["web. 0 A 10.0.0.1"]
    with Discovery(f"dns://{server.host}?port=80") as discovery:
        assert addresses(discovery, "web")
        server.rcode = dns.rcode.SERVFAIL
        wait_until(lambda: discovery.client.snapshot("web").stale)
        assert addresses(discovery, "web") == ["10.0.0.1:80"]
        with pytest.raises(RegistryUnavailableError, match="SERVFAIL"):
            discovery.client.get_instances("other")
        server.rcode = None
        wait_until(lambda: not discovery.client.snapshot("web").stale)


def test_the_next_server_is_asked_and_then_preferred(server):
    with NameServer() as silent:
        silent.silent = True
        with Discovery(f"dns://127.0.0.1:{free_port()},{silent.host},{server.host}/shop.svc") as discovery:
            assert addresses(discovery, "orders") == ["10.0.0.1:8080"]
        assert len(silent.asked) == 1


def test_a_server_whose_name_is_malformed_is_passed_over(server):
    with Discovery(f"dns://ns..invalid,{server.host}/shop.svc") as discovery:
        assert addresses(discovery, "orders") == ["10.0.0.1:8080"]


def test_closing_ends_a_lookup_in_flight(server):
    server.silent = True
    discovery = Discovery(f"dns://{server.host}", timeout=600)
    threading.Thread(target=lambda: (wait_until(lambda: server.asked), discovery.close())).start()
    with pytest.raises(ClosedError):
        discovery.backend.get_instances("orders")


def test_the_systems_servers_and_search_domains(tmp_path, monkeypatch):
    file = tmp_path / "resolv.conf"
    file.write_text("nameserver 127.0.0.1\nsearch shop.svc svc\noptions ndots:2\n")
    monkeypatch.setattr(backend, "RESOLV_CONF", str(file))
    with (
        Namespace() as pod,
        pod.entered(),
        NameServer(*HEADLESS, port=53) as server,
        Discovery("dns://?port=80&family=ipv4") as discovery,
    ):
        for name, tried in {
            "orders": ["orders.shop.svc."],
            "orders.shop": ["orders.shop.shop.svc.", "orders.shop.svc."],
            "orders.shop.svc": ["orders.shop.svc."],
        }.items():
            server.asked.clear()
            assert len(discovery.backend.get_instances(name)) == 2
            assert [asked[0] for asked in server.asked] == tried


@pytest.mark.parametrize(
    "url", ["dns+tls://h", "dns://h/a..b", "dns://h?port=0", "dns://h?namespace=staging"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(ConfigurationError):
        Discovery(url)
