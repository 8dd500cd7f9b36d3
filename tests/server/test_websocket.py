import json
import signal
import socket
import sys

import pytest
from websockets.exceptions import ConnectionClosed

from discovery.protocol import MAX_BATCH, MAX_MESSAGE_BYTES
from tests.server.support import Http, Socket, path, record
from tests.support import wait_until
from tests.support.registries.native import Server

PROVIDER = """
import sys, time
from discovery import Discovery, Registration
Discovery(sys.argv[1]).registry.register(Registration(service_id=sys.argv[2], host="127.0.0.1", port=1))
time.sleep(120)
"""


def test_a_push_comes_before_the_reply_and_holds_only_the_change(server, name):
    with Socket(server) as client:
        client.do("subscribe", service=name)
        assert (client.pushes[0]["full"], client.pushes[0]["policy"]) == (True, {})
        for port in (1, 2, 2):
            client.do("publish", instances=[record(name, port)])
        client.do("cancel", instances=[[name, "1"]])
        deltas = [([i["port"] for i in push["changed"]], push.get("removed")) for push in client.pushes[1:]]
        assert deltas == [([1], None), ([2], None), ([], ["1"])]
        revisions = [push["revision"] for push in client.pushes]
        assert revisions == sorted(set(revisions))
        client.do("unsubscribe", service=name)
        client.do("publish", instances=[record(name, 3)])
        assert len(client.pushes) == 4


def test_a_burst_is_merged(server, name):
    with Socket(server) as client:
        client.do("subscribe", service=name)
        burst = [{"op": "publish", "id": n, "instances": [record(name, n)]} for n in range(1, 101)]
        client.raw.send(json.dumps(burst))
        assert [client.reply()["id"] for _ in burst] == list(range(1, 101))
        assert [len(push["changed"]) for push in client.pushes] == [0, 100]


def test_an_id_that_two_connections_hold_outlasts_the_first(server, http, name):
    with Socket(server) as old, Socket(server) as new, Socket(server) as watcher:
        old.do("publish", instances=[record(name, metadata={"version": "1"}), record(name, 2)])
        new.do("publish", instances=[record(name, metadata={"version": "2"})])
        watcher.do("subscribe", service=name)
        old.do("publish", instances=[record(name, status="DOWN")])
        old.do("cancel", instances=[[name, "8001"]])
        old.close()
        assert watcher.next()["removed"] == ["2"]
        assert [each["metadata"] for each in http("GET", path(name) + "/instances")] == [{"version": "2"}]


def test_a_client_that_reconnects_takes_over_its_old_connection(server, http, name):
    with Socket(server, query=f"client={name}") as old:
        old.do("publish", instances=[record(name, 1), record(name, 2)])
        with Socket(server, query=f"client={name}") as new:
            new.do("cancel", instances=[[name, "1"]])
            with pytest.raises(ConnectionClosed):
                old.next()
            assert http.statuses(name) == {"2": "UP"}
    wait_until(lambda: not http.statuses(name))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_dead_provider_is_removed_and_an_idle_one_stays(server, spawn, name, number):
    with Socket(server) as watcher:
        watcher.do("subscribe", service=name)
        provider = spawn(sys.executable, "-c", PROVIDER, server.url, name)
        assert watcher.next()["changed"]
        provider.signal(number)
        assert watcher.next()["removed"]


def test_a_subscriber_that_falls_behind_gets_a_snapshot_and_not_a_queue(server, name):
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    link.connect(("127.0.0.1", server.port))
    with Socket(server, sock=link, max_queue=1) as slow, Socket(server) as provider:
        slow.do("subscribe", service=name)
        for number in range(400):
            provider.do("publish", instances=[record(name, weight=number, metadata={"pad": "x" * 60_000})])
            slow.raw.pong()  # it is slow, not dead
        pushes = [slow.next()]
        while pushes[-1]["changed"][0]["weight"] != 399:
            pushes.append(slow.next())
        assert pushes[-1]["full"]
        assert len(pushes) < 300


@pytest.mark.parametrize(
    ("message", "request_id", "named"),
    [
        ("", None, "truncated"),
        ("not json", None, "malformed"),
        ("7", None, "object"),
        ('{"op": "dance", "id": 4}', 4, "op"),
        ('{"op": "list"}', None, "id"),
        ('{"op": "query", "id": 4, "service": ""}', 4, "service"),
        (
            '{"op": "publish", "id": 4, "instances": [{"service_id": "", "host": "a", "port": 1}]}',
            4,
            "service_id",
        ),
        ("[" * 100_000, None, ""),
        (json.dumps([{"op": "list", "id": 1}] * 1001), None, "1000"),
        (b"\xff\xfe", None, "malformed"),
    ],
    ids=range(10),
)
def test_a_malformed_request_gets_an_error_and_the_connection_lives(server, message, request_id, named):
    with Socket(server) as client:
        client.raw.send(message)
        reply = client.reply()
        assert reply["id"] == request_id
        assert named in reply["error"]["message"]
        client.do("list")


def test_one_bad_request_in_an_array_spoils_no_other(server):
    with Socket(server) as client:
        client.raw.send('[{"op": "list", "id": 1}, {"op": "x", "id": 2}, {"op": "list", "id": 3}]')
        assert ["error" in client.reply() for _ in range(3)] == [False, True, False]


def test_the_limits_of_a_batch_and_a_message(server, http, name):
    with Socket(server) as client:
        batch = [record(name, port) for port in range(1, MAX_BATCH + 2)]
        assert client.ask("publish", instances=batch)["error"]["code"] == "limit"
        assert "port" in client.ask("publish", instances=[record(name), record(name, 0)])["error"]["message"]
        assert not http.statuses(name)
        client.do("publish", instances=batch[:-1])
        with pytest.raises(ConnectionClosed):
            client.raw.send(" " * (MAX_MESSAGE_BYTES + 1))
            client.next()


def test_the_limits_of_a_connection_and_an_address(name):
    limits = ("registrations=2", "subscriptions=1", "connections_per_address=2")
    with Server(*(f"--limit={limit}" for limit in limits)) as server, Socket(server) as client:
        for _ in range(2):
            client.do("publish", instances=[record(name, 1), record(name, 2)])
            client.do("subscribe", service=name)
        assert "2 registrations" in client.ask("publish", instances=[record(name, 3)])["error"]["message"]
        assert "1 subscriptions" in client.ask("subscribe", service="other")["error"]["message"]
        with Socket(server):
            refusal = Http(server).send("GET", "/healthz")
        assert (refusal.status_code, "2 connections from one address" in refusal.text) == (503, True)
        wait_until(lambda: Http(server).send("GET", "/healthz").ok)


def test_a_server_that_shuts_down_reports_no_removal(name):
    with Server() as server, Socket(server) as provider, Socket(server) as watcher:
        provider.do("publish", instances=[record(name)])
        watcher.do("subscribe", service=name)
        server.process.signal(signal.SIGTERM)
        with pytest.raises(ConnectionClosed) as closed:
            watcher.next()
        assert closed.value.rcvd.code == 1012
        assert server.process.wait() == 0
        assert "Traceback" not in server.process.output
