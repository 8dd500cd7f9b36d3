import codecs
import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

from discovery import Registration, ServiceInstance
from discovery.backends.native import Check, NativeRegistration
from tests.server.support import Socket, path, record, sdk
from tests.support import free_port, require, wait_until


def test_curl_registers_renews_lists_and_leaves(server, name):
    def curl(*arguments):
        command = [require("curl", "apt-get install curl"), "-sSf", "--noproxy", "*", *arguments]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    url = f"localhost:{server.port}/v1/services/{name}/instances"
    assert curl(url) == []
    expected = ServiceInstance(service_id=name, host="10.0.0.7", port=80, instance_id="a").to_dict()
    assert curl("-d", '{"host": "10.0.0.7", "port": 80, "instance_id": "a"}', url) == expected | {"ttl": 15}
    assert curl("-X", "PUT", f"{url}/a/lease") == {"ttl": 15}
    assert curl(url) == [expected]
    curl("-X", "DELETE", f"{url}/a")
    assert curl(url) == []


def test_a_lease_lasts_while_it_is_renewed(http, name):
    http("POST", path(name) + "/instances", record(name, 1, ttl=3))
    http("POST", path(name) + "/instances", record(name, 2, ttl=3))
    wait_until(lambda: http("PUT", path(name, "1", "lease")) and http.statuses(name) == {"1": "UP"})
    assert http.send("PUT", path(name, "2", "lease")).status_code == 404


def test_a_long_poll_ends_with_a_change_or_its_time(http, name):
    target = path(name) + "/instances"
    index = http.send("GET", target).headers["X-Discovery-Index"]
    assert http("GET", target, index=index, wait=0.05) == []
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(http, "GET", target, index=index, wait=300)
        anything = pool.submit(
            http, "GET", "/v1/changes", index=http("GET", "/v1/changes")["revision"], wait=300
        )
        http("POST", target, record(name))
        assert len(waiting.result(20)) == 1
        assert anything.result(20)["revision"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"port": 70000}, "port"),
        ({"host": "http://a"}, "host"),
        ({"weight": -1}, "weight"),
        ({"wieght": 1}, "wieght"),
        ({"service_id": "other"}, "service_id"),
        ({"metadata": {"a": "x" * 70000}}, "metadata"),
        ({"check": {}}, "check"),
        ({"ttl": 0}, "ttl"),
    ],
)
def test_a_bad_field_is_named_and_its_batch_is_not_stored(http, name, fields, named):
    batch = [record(name, 1, ttl=fields.get("ttl")), record(name, 2) | fields]
    response = http.send("POST", path(name) + "/instances", batch)
    assert response.status_code == 400
    assert named in response.json()["message"]
    assert not http.statuses(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(http, name, encoding):
    text = "\r\n" + json.dumps(record(name), indent=2).replace("\n", "\r\n") + "\r\n\r\n"
    assert http.send("POST", path(name) + "/instances", data=codecs.encode(text, encoding)).ok


def test_odd_names_and_ids_pass_through_paths(http, name):
    name, instance_id = f"eu/{name}:1.0", "pod 7/{a}:b%20?#é"
    http("POST", path(name) + "/instances", record(name, instance_id=instance_id))
    http("POST", path(name, instance_id, "drain"))
    assert http.statuses(name) == {instance_id: "OUT_OF_SERVICE"}
    assert http("GET", path(name) + "/instances") == []


def test_the_shortcut_and_the_router_answer_alike(server, http, name):
    http("POST", path(name) + "/instances", [record(name, 1), record(name, 2, status="DOWN")])
    connection, answers = HTTPConnection("127.0.0.1", server.port), []
    for _ in range(2):  # the first other request moves the connection to the router for good
        for query in ("", "", "?all=true", "?namespace=other"):
            connection.request("GET", path(name) + "/instances" + query)
            response = connection.getresponse()
            headers = {key: value for key, value in response.getheaders() if key not in ("Date", "Server")}
            answers.append((response.status, headers, response.read()))
        connection.request("GET", "/healthz")
        assert json.load(connection.getresponse()) == {"status": "ok"}
    connection.close()
    assert answers[:4] == answers[4:]
    assert [len(json.loads(body)) for _, _, body in answers[:4]] == [1, 1, 2, 0]


def test_a_tcp_check_follows_a_persistent_instance(server, http, name):
    check = Check(interval=0.1)
    database = NativeRegistration(
        service_id=name, host="127.0.0.1", port=free_port(), instance_id="db", persistent=True, check=check
    )
    with sdk(server) as owner:
        owner.registry.register(database)
    wait_until(lambda: http.statuses(name) == {"db": "DOWN"})
    with socket.create_server(("127.0.0.1", database.port)):
        wait_until(lambda: http.statuses(name) == {"db": "UP"})
    wait_until(lambda: http.statuses(name) == {"db": "DOWN"})
    with sdk(server) as other:
        other.registry.deregister(database)
    assert not http.statuses(name)


def test_an_http_check_reads_the_status(http, name):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/good" else 500)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as app:
        threading.Thread(target=app.serve_forever, args=[0.05]).start()
        try:
            for key in ("good", "bad"):
                check = {"kind": "http", "path": f"/{key}", "interval": 0.1}
                offer = record(name, app.server_port, instance_id=key, persistent=True, check=check)
                http("POST", path(name) + "/instances", offer)
            wait_until(lambda: http.statuses(name) == {"good": "UP", "bad": "DOWN"})
        finally:
            app.shutdown()
    for key in ("good", "bad"):
        http("DELETE", path(name, key))
    assert not http.statuses(name)


def test_pages_searches_and_summaries(server, http, name):
    with Socket(server, query=f"namespace={name}") as provider:
        instances = [record(f"s{n % 3}", 1000 + n, metadata={"zone": f'Zoné "{n % 2}'}) for n in range(30)]
        provider.do("publish", instances=instances[::-1])
        http("POST", path("s1", "1001", "drain"), namespace=name)

        def ids(**query):
            page = http("GET", "/v1/instances", namespace=name, **query)
            return page["total"], [item["instance_id"] for item in page["items"]]

        assert ids(offset=8, limit=4) == (30, ["1024", "1027", "1001", "1004"])
        assert ids(status="OUT_OF_SERVICE") == (1, ["1001"])
        assert ids(q='zonÉ "1', service="s0", limit=2) == (5, ["1003", "1009"])
        assert [ids(q=field)[0] for field in ("port", "data", "service", "zone")] == [0, 0, 0, 30]
        assert ids(q="127.0.0.1:1003") == (1, ["1003"])
        assert ids(q='zone=Zoné "1')[0] == 15
        summary = http("GET", "/v1/summary", namespace=name)
        assert (summary["services"], summary["statuses"]) == (3, {"UP": 29, "OUT_OF_SERVICE": 1})
        assert http("GET", "/v1/catalog", namespace=name, q="S1")["items"] == [
            http("GET", path("s1"), namespace=name)
        ]
        assert [item["action"] for item in http("GET", "/v1/history", namespace=name)["items"]] == ["drain"]
        assert http("GET", path("s1") + "/overrides", namespace=name)["items"] == [
            {"instance_id": "1001", "present": True, "override": {"drained": True}}
        ]


def test_who_calls_whom(server, http, name):
    with sdk(server, name="shop", namespace=name) as shop, sdk(server, namespace=name) as nameless:
        nameless.registry.register(Registration(service_id="orders", host="127.0.0.1", port=1))
        shop.client.get_instances("orders")
        nameless.client.get_instances("stock")
        assert http("GET", "/v1/graph", namespace=name) == [
            {"consumer": "orders", "service": "stock", "connections": 1},
            {"consumer": "shop", "service": "orders", "connections": 1},
        ]
        consumers = http("GET", path("orders") + "/consumers", namespace=name)["items"]
        assert consumers == [{"name": "shop", "address": "127.0.0.1", "kind": "connection"}]
    wait_until(lambda: not http("GET", "/v1/graph", namespace=name))


def test_metrics_count_instances(http, name):
    http("POST", path(name) + "/instances", [record(name, 1), record(name, 2)])
    families = text_string_to_metric_families(http.send("GET", "/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert [sample.value for sample in samples if sample.labels.get("service") == name] == [2]


def test_the_openapi_description_is_valid(http):
    document = http("GET", "/v1/openapi.json")
    validate(document)
    assert set(document["paths"]["/v1/services/{name}/instances"]) == {"get", "post"}
