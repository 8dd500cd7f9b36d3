"""Ejection, the retry budget and names, on a clock that the test moves."""

import asyncio
import threading
from collections import Counter

import pytest

from discovery import ClosedError, Discovery, NoInstancesError, Registration, RegistryUnavailableError
from discovery.backends.memory import MemoryBackend
from discovery.balancing.call import Call
from discovery.balancing.events import Ejected, Outcome, Restored
from discovery.balancing.names import host_rule
from tests.balancing.clients import KINDS
from tests.support import wait_until


def start(bench, timeout=None):
    return Call(bench.balancer.service("orders"), "GET", {}.get, 0, timeout)


def run(bench, statuses, count):
    """The attempts that calls make, where instances answer by `statuses`."""
    attempts = Counter()
    for _ in range(count):
        call, again = start(bench), True
        while again:
            port = call.begin().port
            attempts[port] += 1
            status = statuses.get(port, 200)
            again = call.answered(status) if status else call.failed(OSError(), Outcome.UNREACHABLE)
    return attempts


def test_ejection_backs_off_up_to_a_limit_and_ends_with_a_success(make_bench):
    with make_bench(2, eject_for_max=4) as bench:
        assert run(bench, {1: 500}, 40)[1] == 5
        trials = []
        for second in range(1, 16):
            bench.now += 1
            trials += [second] * run(bench, {1: 500}, 10)[1]
        assert trials == [1, 3, 7, 11, 15]
        bench.now += 4
        assert run(bench, {}, 10)[1] == 5
        assert len(bench.told(Ejected)) == len(bench.told(Restored)) == 1


def test_an_ejected_instance_gets_one_trial_at_a_time(make_bench):
    with make_bench(2) as bench:
        run(bench, {1: None}, 2)
        bench.now += 1
        assert [start(bench).begin().port for _ in range(10)].count(1) == 1


def test_calls_that_were_in_flight_do_not_lengthen_an_ejection(make_bench):
    with make_bench(2) as bench:
        calls = [start(bench) for _ in range(40)]
        doomed = [call for call in calls if call.begin().port == 1]
        bench.now += 0.1
        for call in doomed:
            call.failed(OSError(), Outcome.UNREACHABLE)
        bench.now += 1
        assert 1 in bench.ports(2)


def test_ejection_survives_a_change_of_the_list_but_not_a_new_registration(make_bench):
    with make_bench(2) as bench:
        run(bench, {1: None}, 2)
        bench.list(3), bench.list(1, weight=5)
        assert set(bench.ports(9)) == {2, 3}
        bench.discovery.registry.deregister(bench.listed[0])
        bench.ports(1)
        bench.list(1)
        assert set(bench.ports(3)) == {1, 2, 3}


def test_when_all_fail_all_stay_in_use(make_bench):
    with make_bench(3) as bench:
        assert run(bench, {1: 500}, 30)[1] == 5
        assert min(run(bench, dict.fromkeys((1, 2, 3), 500), 90).values()) >= 25
        assert min(run(bench, {}, 30).values()) >= 9
        assert len(bench.told(Ejected)) == 1


def test_when_none_can_be_reached_calls_still_try_and_recover(make_bench):
    with make_bench(3) as bench:
        assert run(bench, dict.fromkeys((1, 2, 3)), 10).total() == 30
        assert run(bench, {}, 1).total() == 1
        assert len(run(bench, {}, 9)) == 3


def test_the_budget_bounds_retries_and_is_renewed(make_bench):
    with make_bench(3, eject_after=0) as bench:
        failing = dict.fromkeys((1, 2, 3), 503)
        assert run(bench, failing, 1000).total() == 1000 + 30 + 200
        bench.now += 1000
        assert 30 <= run(bench, failing, 100).total() - 100 <= 52


def test_what_was_never_sent_spends_no_budget(make_bench):
    with make_bench(2, eject_after=0, retry_budget=0, retry_reserve=0) as bench:
        assert run(bench, {1: None}, 200)[2] == 200
        assert run(bench, {1: 503}, 200).total() == 200


def test_a_crash_under_load_is_retried_past_the_budget(make_bench):
    with make_bench(2, retry_reserve=1, retry_budget=0) as bench:
        calls = [start(bench) for _ in range(1000)]
        doomed = [call for call in calls if call.begin().port == 1]
        bench.now += 0.1
        assert all(call.failed(OSError(), Outcome.BROKEN) for call in doomed)


def test_retries_pass_over_instances_that_have_just_failed(make_bench):
    with make_bench(5, eject_after=0, retry_reserve=1000) as bench:
        failing = dict.fromkeys((1, 2, 3, 4), 503)
        run(bench, failing, 5)
        assert run(bench, failing, 100)[5] == 100


def test_attempts_share_the_callers_timeout(make_bench):
    with make_bench(3) as bench:
        call = start(bench, timeout=1.0)
        call.begin()
        assert (call.connect_timeout(1.0), call.read_timeout(1.0)) == (0.5, 1.0)
        bench.now += 0.75
        assert call.answered(503)
        call.begin()
        assert call.read_timeout(1.0) == 0.25
        bench.now += 0.25
        assert not call.answered(503)


async def test_a_pick_takes_the_outcome_of_its_block(make_bench):
    with make_bench(1) as bench:
        for error in None, KeyError(), ConnectionRefusedError(), asyncio.CancelledError():
            try:
                async with bench.discovery.pick("orders"):
                    if error:
                        raise error
            except type(error):
                pass
        with pytest.raises(KeyError), bench.discovery.pick("orders") as pick:
            pick.succeeded()
            raise KeyError
        outcomes = [event.outcome for event in bench.events if hasattr(event, "outcome")]
        assert outcomes == ["success", "broken", "unreachable", "abandoned", "success"]
        assert (await bench.discovery.achoose("orders")).port == 1


def test_a_raising_listener_harms_no_call(make_bench, caplog):
    with make_bench(1) as bench:
        bench.balancer.add_listener(lambda event: 1 / 0)
        assert bench.ports(1) == [1]
    assert "ZeroDivisionError" in caplog.text


def test_errors_say_why_nothing_can_be_called(make_bench):
    with make_bench() as bench:
        with pytest.raises(NoInstancesError, match="unknown service"):
            bench.ports(1)
        bench.list(1, weight=0)
        with pytest.raises(NoInstancesError, match="every weight is 0"):
            bench.ports(1)
    with pytest.raises(ClosedError):
        bench.ports(1)


def test_which_hosts_are_services():
    is_service = host_rule(["*.SVC", "pay.internal"], ["minio", "db.svc"])
    assert all(map(is_service, ["orders", "order_service", "a.b.svc", "pay.internal", "3d"]))
    others = ["localhost", "127.0.0.1", "::1", "2130706433", "0x7f000001", "example.com", "orders.", ""]
    assert not any(map(is_service, [*others, "minio", "db.svc"]))


def test_a_host_means_the_exact_name_else_the_only_one_that_differs_in_case(make_bench, monkeypatch):
    with make_bench() as bench:
        listings, listed = [], bench.discovery.client.get_services
        monkeypatch.setattr(bench.discovery.client, "get_services", lambda: listings.append(1) or listed())
        bench.list(1, "Orders")
        assert {bench.balancer.service_at("orders").name for _ in range(50)} == {"Orders"}
        for _ in range(50):
            with pytest.raises(NoInstancesError, match="unknown service"):
                bench.balancer.service_at("mistyped")
        assert len(listings) == 1

        bench.list(2, "ORDERS")
        bench.now += 11
        wait_until(lambda: not bench.balancer.ready_service_at("orders"))
        with pytest.raises(NoInstancesError, match="'ORDERS', 'Orders'"):
            bench.balancer.service_at("orders")
        bench.list(3, "orders")
        assert bench.balancer.service_at("orders").name == "orders"


def test_a_name_with_capitals_is_called_from_disk_in_an_outage(fleet, monkeypatch):
    monkeypatch.setattr(MemoryBackend, "remote", True)
    port = fleet.serve().port
    with Discovery("memory://outage") as before:
        before.registry.register(Registration(service_id="Orders", host="127.0.0.1", port=port))
        before.choose("Orders")

    def down(*arguments):
        raise RegistryUnavailableError("it is down")

    for method in "watch", "get_instances", "get_services":
        monkeypatch.setattr(MemoryBackend, method, down)
    with Discovery("memory://outage") as during:
        for kind, make in KINDS.items():
            client = make(kind, during)
            assert client.call("GET", "http://orders/").echo["port"] == port
            with pytest.raises(client.connection_error) as caught:
                client.call("GET", "http://billing/")
            assert isinstance(caught.value, RegistryUnavailableError)
            client.close()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "async" in kind or kind == "aiohttp"])
def test_a_first_lookup_does_not_block_the_loop(fleet, client, monkeypatch):
    fleet.add()
    loop_ran, watch = threading.Event(), MemoryBackend.watch

    def slow_watch(*arguments):
        client.runner.get_loop().call_soon_threadsafe(loop_ran.set)
        loop_ran.wait(30)
        return watch(*arguments)

    monkeypatch.setattr(MemoryBackend, "watch", slow_watch)
    assert client.call("GET", "http://orders/").status == 200
