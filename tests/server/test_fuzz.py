"""Seeded mutations of valid messages, against a server with a cap on its memory."""

import contextlib
import copy
import json
import random
import resource
import socket
from http.client import HTTPConnection

import pytest

from discovery.server.doors.rest import ROUTES
from tests.server.support import Http, Socket, path, record
from tests.support.registries.native import Server

VALUES = [
    *(None, True, 0, -1, 2**64, 1e308, float("nan"), 0.5, [], {}, [[]], {"": ""}, ["a", "b"]),
    *("", "*", "a", "a/b", "%", "\0", "\ud800", "é", "::1", '::1%"', "x" * 2000, "UP", "list"),
]
INSTANCE = record(
    "a", instance_id="a", metadata={"version": "1"}, weight=1, status="UP", secure=False, scheme=""
)
REQUESTS = [
    {"op": "publish", "instances": [INSTANCE, INSTANCE]},
    {"op": "persist", "instances": [{"instance": INSTANCE}]},  # with no check, so that nothing is dialled
    *({"op": op, "instances": [["a", "a"], ["a", "a"]]} for op in ("cancel", "forget")),
    *({"op": op, "service": name} for op in ("subscribe", "unsubscribe", "query") for name in "a*"),
    {"op": "list"},
    {"op": "drain", "service": "a", "instance_id": "a", "drained": True},
]
ROWS = [
    {"table": "override", "key": ["public", "a", "a"], "value": {"weight": 1, "metadata": {"a": "b"}}},
    {"table": "service", "key": ["public", "a"], "value": {"policy": {"strategy": "random", "splits": []}}},
    {"table": "instance", "key": ["public", "a", "a"], "value": {"instance": INSTANCE}},
]
BODIES = {
    "register": INSTANCE | {"ttl": 5},
    "set_weight": {"weight": 2},
    "set_metadata": {"metadata": {"a": "b"}},
    "approve_service": {"approved": True},
    "set_strategy": {"strategy": "random"},
    "set_split": {"key": "a", "value": "b", "percent": 5},
    "load": {"version": 1, "rows": ROWS},
}
PARTS = [
    "a",
    "a",
    "a",
    "a",
    "%2F",
    "%",
    "%ff",
    "%00",
    "%ED%A0%80",
    "*",
    "..",
    "x" * 300,
    "-1",
    "1e999",
    "nan",
    "0",
]
PARAMETERS = ["namespace", "all", "index", "offset", "limit", "q", "service", "status", "key"]


@pytest.fixture(scope="module")
def server():
    with Server("--review", env={"MALLOC_ARENA_MAX": 1}) as server:
        if hasattr(resource, "prlimit"):
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (512 << 20, 512 << 20))
        yield server


@pytest.fixture(autouse=True)
def unharmed(server, name):
    with Socket(server) as bystander:
        bystander.do("publish", instances=[record(name)])
        yield
        assert Http(server).statuses(name) == {"8001": "PENDING"}
    assert "Traceback" not in server.process.output, server.process.output[-3000:]


def mutate_value(rng, value):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.05:
        return rng.choice(VALUES)
    value = copy.copy(value)
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_value(rng, value[key])
    return value


def mutate_bytes(rng, data):
    start = rng.randrange(len(data) + 1)
    insert = rng.choice([b"", rng.randbytes(1), rng.randbytes(8), b"[" * 5000, data[start:] * 2, b"\r\n"])
    return data[:start] + insert + data[start + rng.choice([0, 1, 5, len(data)]) :]


def mutated(rng, value):
    data = json.dumps(mutate_value(rng, value) if rng.random() < 0.6 else value).encode()
    return mutate_bytes(rng, data) if rng.random() < 0.2 else data


def test_websocket_messages(server):
    rng = random.Random(1)
    with Socket(server) as client:
        for _ in range(1500):
            requests = [request | {"id": 1} for request in rng.sample(REQUESTS, 3)]
            client.raw.send(mutated(rng, rng.choice([requests, requests[0]])))
            client.raw.send('{"op": "list", "id": 77}')
            while (reply := client.reply())["id"] != 77:
                assert reply.get("error", {}).get("code") != "internal"


def test_rest_requests(server):
    rng = random.Random(2)
    routes = [route for route in ROUTES if route.endpoint.__name__ not in ("create_token", "export")]
    with contextlib.closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        for _ in range(1500):
            route = rng.choice(routes)
            query = "&".join(f"{key}={rng.choice(PARTS)}" for key in rng.sample(PARAMETERS, rng.randrange(3)))
            target = route.path.format(name=rng.choice(PARTS), id=rng.choice(PARTS))
            body = BODIES.get(route.endpoint.__name__)
            connection.request(route.method, f"{target}?wait=0&{query}", body and mutated(rng, body))
            response = connection.getresponse()
            json.load(response)
            assert response.status < 500, (route.method, target, query)


def test_bytes_on_the_socket(server):
    rng = random.Random(3)
    head = "HTTP/1.1\r\nHost: localhost\r\n"
    samples = [
        f"GET {path('a')}/instances?all=true {head}\r\n".encode(),
        f"POST {path('a')}/instances {head}Transfer-Encoding: chunked\r\n\r\n2\r\n{{}}\r\n0\r\n\r\n".encode(),
        f"POST {path('a')}/instances {head}Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{{}}".encode(),
    ]
    handshake = (
        f"GET /v1/connect {head}Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    ).encode()
    frames = b'\x81\x94\0\0\0\0{"op":"list","id":1}\x89\x80\0\0\0\0\x88\x80\0\0\0\0'
    for _ in range(600):
        with (
            socket.create_connection(("127.0.0.1", server.port), 30) as link,
            contextlib.suppress(ConnectionError),
        ):
            if rng.random() < 0.3:
                link.sendall(handshake)
                link.recv(65536)
                link.sendall(mutate_bytes(rng, frames))
            else:
                link.sendall(mutate_bytes(rng, rng.choice([*samples, handshake])))
            link.settimeout(0.002)  # an unfinished message gets no answer
            with contextlib.suppress(TimeoutError):
                assert not link.recv(65536).startswith(b"HTTP/1.1 5")
