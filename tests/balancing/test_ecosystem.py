"""With the tools that surround a client: mocks, tracing, metrics, forks, HTTP/2, WebSockets and gRPC."""

import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import aiohttp.web
import httpx
import pytest
import requests
import responses
import respx

from discovery.integrations.aiohttp import LoadBalancingMiddleware
from discovery.integrations.httpx import AsyncLoadBalancedClient, LoadBalancedClient, LoadBalancedTransport
from discovery.integrations.requests import LoadBalancedSession
from discovery.tracing import untraced
from tests.balancing.replica import answer
from tests.support import BIN, free_port

ROOT = Path(__file__).parents[2]


@responses.activate
def test_responses_mocks_the_instances(fleet):
    fleet.list(1), fleet.list(2)
    responses.get("http://127.0.0.1:1/items", status=503)
    responses.get("http://127.0.0.1:2/items", json=[7])
    session = LoadBalancedSession(fleet.discovery)
    for response in session.get("http://orders/items"), session.get("http://orders/items"):
        assert (response.json(), response.url, response.instance.port) == ([7], "http://orders/items", 2)


@respx.mock
async def test_respx_mocks_the_instances(fleet):
    fleet.list(1), fleet.list(2)
    respx.post("http://127.0.0.1:1/items").mock(side_effect=httpx.ConnectError)
    respx.route(url="http://127.0.0.1:2/items").respond(json=[7])
    with LoadBalancedClient(fleet.discovery, base_url="http://orders") as client:
        assert [client.post("/items").json(), client.post("/items").json(), client.get("/items").json()] == [
            [7]
        ] * 3
    async with AsyncLoadBalancedClient(fleet.discovery) as client:
        assert (await client.get("http://orders/items")).json() == [7]


def test_an_inner_transport_gets_every_attempt(fleet):
    for port in range(1, 7):
        fleet.list(port)
    seen = []

    def refuse(request):
        seen.append(request.url.port)
        raise httpx.ConnectError("refused")

    client = httpx.Client(transport=LoadBalancedTransport(fleet.discovery, httpx.MockTransport(refuse)))
    with pytest.raises(httpx.ConnectError) as caught:
        client.get("http://orders/")
    assert len(seen) == len(set(seen)) == 3
    assert caught.value.request.url == "http://orders/"


def test_an_adapter_mounted_for_one_service_refuses_outside_redirects(fleet):
    orders, outside = fleet.add(), fleet.serve()
    session = requests.Session()
    session.mount("http://orders/", LoadBalancedSession(fleet.discovery).get_adapter("http://"))
    with pytest.raises(requests.ConnectionError, match="refused a redirect"):
        session.get(f"http://127.0.0.1:{outside.port}/redirect?to=http://orders/")
    assert not orders.seen


def test_requests_hooks_see_only_the_final_response(fleet):
    fleet.add(answer(503)), fleet.add(), fleet.add_dead()
    session, statuses = LoadBalancedSession(fleet.discovery), []
    for _ in range(3):
        session.get("http://orders/", hooks={"response": lambda r, **_: statuses.append(r.status_code)})
    assert statuses == [200] * 3


@pytest.fixture
def spans():
    from opentelemetry.instrumentation import aiohttp_client, httpx, requests
    from opentelemetry.sdk.trace import TracerProvider, export
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
    instrumentors = [
        requests.RequestsInstrumentor(),
        httpx.HTTPXClientInstrumentor(),
        httpx.HTTPX2ClientInstrumentor(),
        aiohttp_client.AioHttpClientInstrumentor(),
    ]
    for instrumentor in instrumentors:
        instrumentor.instrument(tracer_provider=provider)
    yield exporter.get_finished_spans
    for instrumentor in instrumentors:
        instrumentor.uninstrument()


def test_each_attempt_is_one_span_that_names_the_service(spans, make_fleet, kind):
    fleet = make_fleet(zone="near")
    fleet.add_dead(metadata={"hint": "first"})
    busy, good = fleet.add(answer(503), metadata={"zone": "near"}), fleet.add()
    fleet.client(kind).call("GET", "http://orders/", headers={"X-Discovery-Hint": "first"})
    attempts = 1 if kind == "requests-adapter" else 3  # a plain session opens its span above the adapter
    assert [span.attributes.get("peer.service") for span in spans()] == ["orders"] * attempts
    assert [span.status.is_ok for span in spans()] == [False, False, True][-attempts:]
    assert all(span.parent is None for span in spans())
    for replica, span in zip((good, busy), reversed(spans()), strict=False):
        assert f"{span.context.span_id:016x}" in replica.seen[0]["headers"]["traceparent"]


def test_untraced_calls_make_no_spans(spans, fleet):
    with untraced():
        requests.get(f"http://127.0.0.1:{fleet.serve().port}/")
    assert not spans()


def test_metrics(make_fleet):
    from prometheus_client import REGISTRY

    fleet = make_fleet(metrics=True, eject_for=60)
    fleet.add(name="metered"), fleet.add_dead(name="metered")
    for _ in range(4):
        LoadBalancedSession(fleet.discovery).get("http://metered/")

    def value(name, **labels):
        return REGISTRY.get_sample_value(f"discovery_client_{name}", {"service": "metered", **labels})

    names = "picks_total", "retries_total", "ejections_total", "instances", "ejected", "stale"
    assert [value(name) for name in names] == [5, 1, 1, 2, 1, 0]
    assert value("attempt_seconds_count", outcome="success") == 4


def test_nothing_heavy_is_loaded_unless_it_is_used():
    program = """if True:
        import sys, discovery
        d = discovery.Discovery("memory://")
        d.registry.register(discovery.Registration(service_id="orders", host="127.0.0.1", port=1))
        d.choose("orders")
        print({"prometheus_client", "discovery.probing", "requests", "asyncio"} & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.parametrize("kind", ["requests", "requests-adapter", "httpx", "httpx2-transport"])
def test_a_forked_child_makes_its_own_connections(fleet, client):
    replica = fleet.add()
    client.call("GET", "http://orders/")
    if not (child := os.fork()):
        try:
            os._exit(client.call("GET", "http://orders/").status)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 200
    client.call("GET", "http://orders/")
    assert (len(replica.seen), len(replica.connections)) == (3, 2)


@pytest.mark.parametrize("library", ["httpx", "httpx2"])
def test_http2(fleet, spawn, tmp_path, library):
    (tmp_path / "app.py").write_text("def app(env, start):\n    start('200 OK', [])\n    return [b'ok']\n")
    servers = {}
    for port in free_port(), free_port():
        command = BIN / "hypercorn", "--workers=0", f"--bind=127.0.0.1:{port}", "app:app"
        servers[port] = spawn(*command, cwd=tmp_path)
        fleet.list(port)
    leaving, _ = (server.wait_for_port(port) for port, server in servers.items())
    ours = importlib.import_module(f"discovery.integrations.{library}")
    with ours.LoadBalancedClient(fleet.discovery, http1=False, http2=True) as client:
        replies = [client.get("http://orders/") for _ in range(4)]
        assert [reply.extensions["stream_id"] for reply in replies] == [1, 1, 3, 3], "connections are reused"
        leaving.signal(signal.SIGTERM)
        leaving.wait()
        replies += [client.post("http://orders/", content=b"order") for _ in range(4)]
    assert {(reply.http_version, reply.text) for reply in replies} == {("HTTP/2", "ok")}


async def test_a_websocket_through_aiohttp(fleet):
    async def greet(request):
        socket = aiohttp.web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_str("hello")
        await socket.close()
        return socket

    app = aiohttp.web.Application()
    app.router.add_get("/", greet)
    await (runner := aiohttp.web.AppRunner(app)).setup()
    await aiohttp.web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    fleet.list(port), fleet.add_dead()
    async with aiohttp.ClientSession(middlewares=[LoadBalancingMiddleware(fleet.discovery)]) as session:
        for _ in range(2):
            async with session.ws_connect("ws://orders/") as socket:
                assert await socket.receive_str() == "hello"
    await runner.cleanup()


def test_the_grpc_example():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "grpc_pick.py"], text=True, timeout=120
    )
    before, after = (line.partition(": ")[2].split() for line in printed.splitlines())
    assert (sorted(before), after) == (["a", "a", "b", "b"], ["b"] * 4)
