"""What each client does when instances fail."""

import signal
import socket
import sys
import threading
import time

import pytest

from discovery.balancing.events import Ejected, Finished, Outcome, Picked, Restored, Retried
from tests.balancing import replica as replicas
from tests.balancing.replica import answer, crash, crash_after_headers, crash_in_body, hang
from tests.support import free_port, wait_until
from tests.support.namespaces import Namespace

FIRST = {"hint": "first"}
TO_FIRST = {"X-Discovery-Hint": "first"}


@pytest.mark.parametrize("body", [b"order", [b"or", b"der"]])
def test_what_was_never_sent_goes_elsewhere(fleet, client, body):
    dead, live = fleet.add_dead(metadata=FIRST), fleet.add()
    assert client.call("POST", "http://orders/", body=body, headers=TO_FIRST).echo["body"] == "order"
    assert [(type(event), event.instance.port) for event in fleet.events] == [
        *[(kind, dead.port) for kind in (Picked, Finished, Ejected, Retried)],
        *[(kind, live.port) for kind in (Picked, Finished)],
    ]


def test_one_live_instance_among_many_dead_is_found_within_the_retries(fleet, client):
    live = fleet.add(weight=0.001)
    for _ in range(12):
        fleet.add_dead()
    assert client.call("POST", "http://orders/").echo["port"] == live.port
    assert len(fleet.told(Picked)) <= 3


@pytest.mark.parametrize("retries", [0, 1, 2])
@pytest.mark.parametrize("behave", [crash, answer(503)])
def test_retries_bound_the_attempts_and_each_goes_elsewhere(make_fleet, kind, retries, behave):
    fleet = make_fleet(retries=retries)
    failing, client = [fleet.add(behave) for _ in range(4)], fleet.client(kind)
    if behave is crash:
        with pytest.raises(client.error):
            client.call("GET", "http://orders/")
    else:
        assert client.call("GET", "http://orders/").status == 503
    assert sorted(len(each.seen) for each in failing) == [0] * (3 - retries) + [1] * (retries + 1)


def test_with_no_retries_a_refused_connection_is_the_librarys_error(make_fleet, kind):
    fleet = make_fleet(retries=0)
    fleet.add_dead(metadata=FIRST), fleet.add()
    client = fleet.client(kind)
    with pytest.raises(client.connection_error):
        client.call("GET", "http://orders/", headers=TO_FIRST)


@pytest.mark.parametrize("behave", [crash, crash_after_headers, answer(502), answer(503), answer(504)])
def test_an_idempotent_call_is_sent_again(fleet, client, behave):
    bad, good = fleet.add(behave, metadata=FIRST), fleet.add()
    for method, headers in ("GET", {}), ("PUT", {}), ("POST", {"Idempotency-Key": "7"}):
        echo = client.call(method, "http://orders/", body=b"same", headers=TO_FIRST | headers).echo
        assert (echo["port"], echo["body"]) == (good.port, "same")
    assert len(bad.seen) == 3


def test_a_crash_in_mid_body(fleet, client):
    _, good = fleet.add(crash_in_body, metadata=FIRST), fleet.add()
    try:
        assert client.call("GET", "http://orders/", headers=TO_FIRST).echo["port"] == good.port
    except client.error:
        assert not client.reads_whole_body


@pytest.mark.parametrize(("method", "body"), [("POST", b"order"), ("PUT", [b"a ", b"stream"])])
def test_a_post_or_a_consumed_stream_is_never_sent_again(fleet, client, method, body):
    bad, good = fleet.add(metadata=FIRST), fleet.add()
    options = {"body": body, "headers": TO_FIRST}
    bad.behave = answer(503)
    assert client.call(method, "http://orders/", **options).status == 503
    bad.behave = crash  # on a reused connection
    with pytest.raises(client.error):
        client.call(method, "http://orders/", **options)
    bad.behave = hang
    with pytest.raises(client.timeout_error):
        client.call(method, "http://orders/", timeout=0.3, **options)
    wait_until(lambda: len(bad.seen) == 3)
    assert not good.seen


def test_a_500_is_returned_and_counts_towards_ejection(make_fleet, kind):
    fleet = make_fleet(eject_for=60)
    fleet.add(answer(500)), fleet.add(answer(404))
    client = fleet.client(kind)
    statuses = [client.call("GET", "http://orders/").status for _ in range(16)]
    assert (statuses.count(500), statuses.count(404)) == (5, 11)


def test_the_callers_timeout_covers_all_attempts(fleet, client):
    stuck = [fleet.add(hang) for _ in range(3)]
    with pytest.raises(client.timeout_error):
        client.call("GET", "http://orders/", timeout=0.3)
    assert wait_until(lambda: sum(len(each.seen) for each in stuck)) == 1


def test_attempt_timeout_gets_past_a_frozen_instance(make_fleet, kind):
    fleet = make_fleet(attempt_timeout=0.2)
    _, good = fleet.add(hang, metadata=FIRST), fleet.add()
    assert fleet.client(kind).call("GET", "http://orders/", headers=TO_FIRST).echo["port"] == good.port


@pytest.mark.parametrize("leaves", [True, False])
def test_a_pooled_connection_that_the_instance_closed_does_not_fail_a_post(fleet, client, leaves):
    old, other = fleet.add(metadata=FIRST), fleet.add()
    client.call("GET", "http://orders/", headers=TO_FIRST)
    old.stop() if leaves else old.hang_up()
    echo = client.call("POST", "http://orders/", body=b"order", headers=TO_FIRST).echo
    assert echo["port"] == (other if leaves else old).port


def test_an_ejected_instance_is_taken_back(make_fleet, kind):
    fleet = make_fleet(eject_for=0.05, eject_for_max=0.05)
    returning, client = fleet.add_dead(), fleet.client(kind)
    fleet.add()
    wait_until(lambda: client.call("GET", "http://orders/") and fleet.told(Ejected))
    fleet.serve(port=returning.port)
    wait_until(lambda: client.call("GET", "http://orders/").instance.port == returning.port)
    assert len(fleet.told(Ejected)) == len(fleet.told(Restored)) == 1


def test_killed_replicas_cost_no_call(fleet, client, spawn):
    ports = [free_port() for _ in range(4)]
    doomed = [spawn(sys.executable, "-S", "-I", replicas.__file__, port) for port in ports]
    for process, port in zip(doomed, ports, strict=True):
        process.wait_for_port(port)
        fleet.list(port)
    survivor = fleet.add()
    threading.Timer(0.1, doomed[0].signal, [signal.SIGKILL]).start()
    while doomed[0].running:
        assert client.call("GET", "http://orders/").status == 200
    for process in doomed:
        process.close()
    assert {client.call("GET", "http://orders/").echo["port"] for _ in range(10)} == {survivor.port}


@pytest.mark.parametrize("probe", ["/health", "tcp"])
def test_active_checks_eject_and_take_back(make_fleet, probe):
    fleet = make_fleet(probe=probe, probe_interval=0.05)
    good, port = fleet.add(), fleet.add_dead().port
    sick = fleet.serve(answer(503), port=port) if probe != "tcp" else None
    fleet.discovery.choose("orders")
    assert wait_until(lambda: fleet.told(Ejected))[0].instance.port == port
    assert {fleet.discovery.choose("orders").port for _ in range(4)} == {good.port}
    (sick or fleet.serve(port=port)).behave = None
    wait_until(lambda: fleet.told(Restored))
    assert {fleet.discovery.choose("orders").port for _ in range(4)} == {good.port, port}


@pytest.fixture(scope="module")
def namespace():
    with Namespace() as made:
        yield made


def drop_packets(namespace, port):
    namespace.nft(
        f"table inet t{port} {{ chain c {{ type filter hook input priority 0; "
        f"tcp dport {port} drop; tcp sport {port} drop; }}; }}"
    )


@pytest.mark.parametrize("when", ["before connecting", "while pooled", "while it works"])
def test_a_host_that_drops_packets_costs_a_delay_and_no_failure(namespace, make_fleet, kind, when):
    fleet = make_fleet(connect_timeout=0.3, eject_for=60)
    with namespace.entered():
        lost, good = fleet.add(metadata=FIRST, port=free_port()), fleet.add(port=free_port())
        client = fleet.client(kind)
        if when == "while pooled":
            client.call("GET", "http://orders/", headers=TO_FIRST)

        def vanish(handler):
            handler.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            drop_packets(namespace, lost.port)

        if when == "while it works":
            lost.behave = vanish
        else:
            drop_packets(namespace, lost.port)
        method, began = "POST" if when == "before connecting" else "GET", time.monotonic()
        assert client.call(method, "http://orders/", headers=TO_FIRST, timeout=60).echo["port"] == good.port
        assert time.monotonic() - began < 30
        assert {client.call("GET", "http://orders/").echo["port"] for _ in range(4)} == {good.port}
        assert Outcome.UNREACHABLE in [event.outcome for event in fleet.told(Finished)]
