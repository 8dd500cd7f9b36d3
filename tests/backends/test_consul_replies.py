"""Replies that the installed Consul cannot be made to give, from a scripted server; and the HTTP link."""

import contextlib
import http.server
import json
import socket
import sys
import threading
import time
from urllib.parse import parse_qs, urlsplit

import pytest
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from discovery import (
    AuthError,
    ClosedError,
    Discovery,
    Registration,
    RegistryUnavailableError,
    Status,
    ValidationError,
)
from discovery.backends._sockets import Sockets
from discovery.backends.consul import grace, records, registrar
from tests.support import free_port, wait_until

ME = Registration(service_id="orders", host="127.0.0.1", port=8001)


class Scripted(http.server.ThreadingHTTPServer):
    """`answer(path, query)` gives a status, a body and headers; or None, to keep the caller waiting."""

    def __init__(self, answer):
        super().__init__(("127.0.0.1", free_port()), self.Handler)
        self.answer, self.requests, self.host = answer, [], f"127.0.0.1:{self.server_port}"
        self.url = f"consul://{self.host}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(self)
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            target = urlsplit(self.path)
            if not (reply := self.server.answer(target.path, parse_qs(target.query))):
                self.rfile.read()
                return
            status, body, headers = reply
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_PUT = do_GET

        def log_message(self, *args):
            pass

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


def always(status, body, **headers):
    return Scripted(lambda path, query: (status, body, headers))


def entry(port, *checks):
    service = {"ID": f"orders-{port}", "Service": "orders", "Address": "", "Tags": None, "Meta": None}
    return {
        "Node": {"Node": "vm", "Address": "10.0.0.1", "Partition": "default"},
        "Service": service | ({"Port": port} if port else {}) | {"PeerName": "", "Proxy": {"Mode": ""}},
        "Checks": list(checks),
    }


def test_an_index_that_goes_backwards_holds_the_missing_back():
    state = {"index": 50, "list": [entry(1), entry(2), entry(None)]}

    def answer(path, query):
        if query.get("index") == ["50"]:
            state.update(index=7, list=[entry(1)])
        return (
            None if query.get("index") == ["7"] else (200, state["list"], {"X-Consul-Index": state["index"]})
        )

    with Scripted(answer) as consul, Discovery(consul.url, hold_back=0.3) as discovery:
        seen = []
        discovery.client.subscribe("orders", seen.append)
        wait_until(lambda: seen and len(seen[-1].instances) == 1)
    assert [(len(each.instances), each.stale) for each in seen[-2:]] == [(2, True), (1, False)]


def test_a_server_that_never_blocks_is_not_hammered():
    with always(200, [entry(1)], **{"X-Consul-Index": 0}) as consul, Discovery(consul.url) as discovery:
        started = time.monotonic()
        assert discovery.client.get_instances("orders")
        wait_until(lambda: len(consul.requests) >= 3)
        assert time.monotonic() - started >= 1
        assert "index=1&" in consul.requests[-1].path


def test_a_current_agents_404_means_gone():
    def answer(path, query):
        return (200, "", {}) if path.endswith("/register") else (404, 'Unknown check ID "service:x"', {})

    with Scripted(answer) as consul, Discovery(f"{consul.url}?reap_after=90") as discovery:
        discovery.backend.register(ME)
        heartbeat = json.loads(consul.requests[-1].body)["checks"][0]
        assert (heartbeat["TTL"], heartbeat["DeregisterCriticalServiceAfter"]) == ("8000ms", "90000ms")
        assert discovery.backend.renew([ME]) == [ME]
        discovery.backend.deregister(ME)


def test_a_process_with_many_entries_beats_less_often_and_still_notices_their_loss():
    def answer(path, query):
        return (200, "", {}) if path.endswith("/register") or ("/pass/" in path and known) else (404, "", {})

    known, many = True, [ME.replace(port=port) for port in range(1, 26)]
    with (
        Scripted(answer) as consul,
        Discovery(consul.url) as discovery,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(registrar, "TTL_PER_ENTRY", 8)
        discovery.backend.register_all(many)
        assert any(b'"TTL": "200000ms"' in request.body for request in consul.requests)
        consul.requests.clear()
        assert not discovery.backend.renew(many)
        assert sum("/pass/" in request.path for request in consul.requests) == 1
        known = False
        assert discovery.backend.renew(many) == many


def test_a_renewal_during_a_batch_does_not_have_it_written_twice():
    def answer(path, query):
        if path.endswith("/register"):
            gone.extend(discovery.backend.renew(batch))
        return (200, "", {}) if path.endswith("/register") or "/pass/" in path else (404, "", {})

    gone, batch = [], [ME, ME.replace(port=8002)]
    with Scripted(answer) as consul, Discovery(consul.url, timeout=30) as discovery:
        discovery.backend.register_all(batch)
    assert not gone


def test_a_removal_that_a_lost_agent_missed_does_not_keep_the_other_entries_from_moving():
    def answer(path, query):
        return (200, "", {}) if path.endswith("/register") or "/pass/" in path else (404, "", {})

    staying = ME.replace(port=8002)
    with (
        Scripted(answer) as lost,
        Scripted(answer) as spare,
        Discovery(f"{lost.url},{spare.host}") as discovery,
    ):
        discovery.registry.register_all([ME, staying])
        lost.answer = lambda path, query: (503, "", {})
        with contextlib.suppress(RegistryUnavailableError):  # unless a renewal has moved it already
            discovery.registry.deregister(ME)
        wait_until(lambda: any(request.path.endswith("/register") for request in spare.requests))
        wait_until(lambda: discovery.registry.is_registered(staying) and not discovery.registry.error)


def test_an_entry_that_is_nested_too_deeply_is_skipped():
    # Left open, since newer Pythons have the stack to read any nesting that Consul's Meta can hold.
    text = '{"x":' + "[" * 30_000
    deep = entry(2)
    deep["Service"]["Meta"] = {f"discovery-v1-{n}": text[n * 512 : (n + 1) * 512] for n in range(60)}
    assert list(records.read_entries("orders", [json.dumps(entry(1)), json.dumps(deep)])) == ["orders-1"]


def test_a_list_that_acls_emptied_is_a_refusal():
    headers = {"X-Consul-Index": 5, "X-Consul-Results-Filtered-By-ACLs": "true"}
    with (
        always(200, [], **headers) as consul,
        Discovery(consul.url, token="t") as discovery,
        pytest.raises(AuthError, match="node read"),
    ):
        discovery.client.get_instances("orders")


@pytest.mark.parametrize("trouble", [(429, "too many concurrent connections"), (500, "No cluster leader")])
def test_an_unwell_agent_is_passed_over(trouble):
    with always(*trouble) as unwell, always(200, {"orders": None}) as well:
        with Discovery(f"{unwell.url},{well.host}") as discovery:
            assert discovery.client.get_services() == discovery.client.get_services() == ["orders"]
        assert len(unwell.requests) == 1
        with Discovery(unwell.url) as discovery, pytest.raises(RegistryUnavailableError, match=trouble[1]):
            discovery.client.get_services()


@pytest.mark.parametrize("reply", [(200, "<html>"), (200, {"a": 1}), (404, "no such page")])
def test_something_that_is_not_consul_is_an_error(reply):
    with always(*reply) as other, Discovery(other.url) as discovery:
        for call in (discovery.client.get_services, lambda: discovery.client.get_instances("orders")):
            with pytest.raises(RegistryUnavailableError):
                call()


def test_credentials_follow_no_redirect_and_appear_in_no_error():
    with always(200, {}) as elsewhere, always(307, "", Location=f"http://{elsewhere.host}/") as consul:
        with Discovery(f"consul://me:p%40ss@{consul.host}/behind/a-proxy", token="s3cret") as discovery:
            with pytest.raises(RegistryUnavailableError, match="redirect"):
                discovery.client.get_services()
            consul.answer = lambda path, query: (403, "who is s3cret, or p@ss?", {})
            with pytest.raises(AuthError, match=r"who is \*\*\*, or \*\*\*"):
                discovery.client.get_services()
        assert not elsewhere.requests
    assert consul.requests[0].path == "/behind/a-proxy/v1/catalog/services"
    assert consul.requests[0].headers["Authorization"] == "Basic bWU6cEBzcw=="


def test_an_error_page_that_repeats_the_request_shows_no_credential(tmp_path, monkeypatch):
    def echo(path, query):
        headers = consul.requests[-1].headers
        return 403, f"{headers['X-Consul-Token']} and {headers['Authorization']} and p%40ss", {}

    (file := tmp_path / "token").write_text("from-the-file")
    monkeypatch.setenv("CONSUL_HTTP_TOKEN_FILE", str(file))
    with (
        Scripted(echo) as consul,
        Discovery(f"consul://me:p%40ss@{consul.host}") as discovery,
        pytest.raises(AuthError) as refusal,
    ):
        discovery.client.get_services()
    assert str(refusal.value).endswith("403 *** and Basic *** and ***")


@pytest.mark.parametrize("token", ["two\nlines", "\u201cpasted\u201d"])
def test_a_token_that_no_header_can_hold_is_no_outage(token):
    with (
        always(200, {}) as consul,
        Discovery(consul.url, token=token) as discovery,
        pytest.raises(ValidationError, match="token holds a character"),
    ):
        discovery.client.get_services()


@pytest.mark.parametrize(("scheme", "below"), [("consul", "/v1/catalog/services"), ("eureka", "/apps/delta")])
def test_the_urls_path_stays_a_path(scheme, below):
    with (
        always(404, "") as server,
        Discovery(f"{scheme}://{server.host}/a%3Fb%23c%2541") as discovery,
        pytest.raises(RegistryUnavailableError),
    ):
        discovery.client.get_services()
    assert server.requests[0].path == f"/a%3Fb%23c%2541{below}"


@pytest.mark.parametrize("trust_env", [False, True])
def test_a_proxy_is_used_only_when_asked_for(monkeypatch, trust_env):
    with always(200, {"direct": []}) as consul, always(200, {"proxied": []}) as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.host}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with Discovery(consul.url, trust_env=trust_env) as discovery:
            assert discovery.client.get_services() == ["proxied" if trust_env else "direct"]


def test_calls_to_the_registry_make_no_spans():
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    RequestsInstrumentor().instrument(tracer_provider=provider)
    try:
        with always(200, {"orders": []}) as consul, Discovery(consul.url) as discovery:
            assert discovery.client.get_services()
    finally:
        RequestsInstrumentor().uninstrument()
    assert not spans.get_finished_spans()


@pytest.mark.parametrize("scheme", ["consul", "consul+tls"])
def test_closing_ends_a_call_in_flight(scheme):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        discovery = Discovery(f"{scheme}://127.0.0.1:{frozen.getsockname()[1]}", timeout=600)

        def close_once_asked():
            with frozen.accept()[0] as connection:
                connection.recv(1)
                discovery.close()
                ended.wait(60)

        ended = threading.Event()
        threading.Thread(target=close_once_asked).start()
        with pytest.raises(ClosedError):
            discovery.backend.get_services()
        ended.set()


def test_closing_while_watches_start_ends_them_all():
    sockets, interval = Sockets(), sys.getswitchinterval()
    branches = [sockets.branch() for _ in range(20_000)]
    starting = threading.Thread(target=lambda: branches.extend(sockets.branch() for _ in range(20_000)))
    sys.setswitchinterval(1e-5)
    try:
        starting.start()
        sockets.shut()
    finally:
        sys.setswitchinterval(interval)
        starting.join()
    assert all(branch.closed for branch in branches)


EXPIRED = {"CheckID": "service:x", "Type": "ttl", "Status": "critical", "Output": "TTL expired"}
AGENT_GONE = {"CheckID": "serfHealth", "Status": "critical", "Output": "Agent not live or unreachable"}
FAILED = {**EXPIRED, "Output": "the database is down"}
DRAINED = {"CheckID": "_service_maintenance:x", "Type": "ttl", "Status": "critical"}


@pytest.mark.parametrize(
    ("checks", "seconds"),
    [([EXPIRED], 4), ([AGENT_GONE, EXPIRED], 15), ([FAILED], 0), ([EXPIRED, DRAINED], 0)],
)
def test_only_silence_is_forgiven_and_only_for_a_while(checks, seconds):
    def is_up(memory, now, *checks):
        entries = records.read_entries("orders", [json.dumps(entry(1, *checks))])
        return memory.apply(entries, now)[0][0].status is Status.UP

    memory = grace.Grace(15)
    assert is_up(memory, 0)
    assert sum(is_up(memory, now, *checks) for now in range(30)) == seconds
    assert not is_up(grace.Grace(15), 0, *checks)
