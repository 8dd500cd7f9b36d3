"""Answers that a real server gives only when it is old, secured, starting or behind on its cache."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from discovery import AuthError, Discovery, NotRegisteredError, Registration, RegistryUnavailableError, Status
from tests.support import wait_until

DELTA, EVERYTHING = "/eureka/apps/delta", "/eureka/apps/"


def entry(port, name="orders", **fields):
    port_field = {"$": port, "@enabled": "true"}
    return {"app": name.upper(), "instanceId": str(port), "hostName": "h", "port": port_field} | fields


def listing(*entries, hash=""):
    applications = [{"name": "any", "instance": list(entries)}]
    return {"applications": {"apps__hashcode": hash, "application": applications}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answers.get(self.path, 404)
        if self.headers["Authorization"] != self.server.login:
            answer = 401
        self.server.asked.append(self.path)
        self.send_response(answer if isinstance(answer, int) else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def stub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as stub:
        stub.answers, stub.asked, stub.login = {DELTA: listing(), EVERYTHING: listing()}, [], None
        stub.address = f"127.0.0.1:{stub.server_port}"
        threading.Thread(target=stub.serve_forever, args=[0.01], daemon=True).start()
        yield stub
        stub.shutdown()


@pytest.fixture
def client(stub):
    """It polls too seldom to matter: `get_services` makes it fetch."""
    with Discovery(f"eureka://{stub.address}?poll=30", disk_cache=False) as discovery:
        yield discovery.client


def ports(client, name="orders"):
    return sorted(instance.port for instance in client.get_instances(name))


def test_one_delta_serves_every_service(stub, client):
    names = [f"service-{number}" for number in range(50)]
    stub.answers[EVERYTHING] = listing(*(entry(1, name) for name in names))
    assert all(ports(client, name) == [1] for name in names)
    stub.answers[DELTA] = listing(*(entry(2, name) for name in names), hash="UP_100_")
    client.get_services()
    assert all(ports(client, name) == [1, 2] for name in names)
    assert stub.asked == [DELTA, EVERYTHING, DELTA]


def test_a_wrong_hash_costs_one_full_fetch(stub, client):
    assert ports(client) == []
    stub.answers = {DELTA: listing(hash="DOWN_1_UP_1_"), EVERYTHING: listing(entry(1))}
    for _ in range(3):
        client.get_services()
    assert ports(client) == [1]
    assert stub.asked.count(EVERYTHING) == 2


def test_the_newer_of_two_cached_answers_wins(stub, client):
    def at(time, port, **fields):
        return entry(port, lastUpdatedTimestamp=str(time), **fields)

    stub.answers[EVERYTHING] = listing(at(1, 1), at(3, 2), at(3, 3, status="DOWN"))
    stub.answers[DELTA] = listing(
        at(2, 1, actionType="DELETED"), at(2, 2, actionType="DELETED"), at(2, 3), at(2, 4)
    )
    assert ports(client) == [2, 4]


def test_an_instance_that_left_during_an_outage_is_not_held_back(stub, client):
    stub.answers[EVERYTHING] = listing(entry(1), entry(2))
    assert ports(client) == [1, 2]
    stub.answers[DELTA] = 503
    with pytest.raises(RegistryUnavailableError):
        client.get_services()
    stub.answers = {EVERYTHING: listing(entry(1)), DELTA: listing(entry(2, actionType="DELETED"))}
    wait_until(lambda: not client.snapshot("orders").stale)
    assert ports(client) == [1]


def test_a_server_without_deltas_is_read_whole(stub, client):
    stub.answers = {DELTA: 403, EVERYTHING: listing(entry(1), entry(2))}
    assert ports(client) == [1, 2]
    stub.answers[EVERYTHING] = listing(entry(2))
    client.get_services()
    assert ports(client) == [2]

    stub.answers[EVERYTHING] = listing()  # it has restarted
    client.get_services()
    assert ports(client) == [2]
    assert client.snapshot("orders").stale


def test_a_server_that_is_not_ready_is_unavailable(stub, client):
    stub.answers = {DELTA: 403, EVERYTHING: 403}
    with pytest.raises(RegistryUnavailableError, match="403"):
        client.get_instances("orders")


def test_an_old_servers_spelling_is_read(stub, client):
    old = entry(1, overriddenstatus="OUT_OF_SERVICE") | {"port": {"$": "8080", "@enabled": "true"}}
    stub.answers[EVERYTHING] = {"applications": {"application": {"name": "ORDERS", "instance": old}}}
    [instance] = client.snapshot("orders").all_instances
    assert (instance.port, instance.status) == (8080, Status.OUT_OF_SERVICE)


def test_malformed_records_are_skipped(stub, client):
    everything = listing(entry(1), None, {"app": 7}, entry(0), entry(2, metadata={"a": []}))
    everything["applications"]["application"].insert(0, "nonsense")
    stub.answers[EVERYTHING] = everything
    assert ports(client) == [1]


def test_an_empty_id_names_no_instance(stub):
    stub.answers["/eureka/apps/ORDERS/"] = {"application": {"name": "ORDERS", "instance": [entry(1)]}}
    with Discovery(f"eureka://{stub.address}") as discovery, pytest.raises(NotRegisteredError):
        discovery.backend.set_drained("orders", "", True)


def test_basic_auth(stub):
    stub.login = "Basic " + base64.b64encode(b"me:p@ss/word").decode()
    stub.answers |= {EVERYTHING: listing(entry(1)), "/eureka/apps/ORDERS": 403}
    with Discovery(f"eureka://me:wrong@{stub.address}") as refused, pytest.raises(AuthError):
        refused.client.get_instances("orders")
    with Discovery(f"eureka://me:p%40ss%2Fword@{stub.address}") as discovery:
        assert ports(discovery.client) == [1]
        with pytest.raises(AuthError, match="CSRF"):
            discovery.registry.register(Registration(service_id="orders", host="h", port=1))
