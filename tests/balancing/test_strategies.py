import itertools
import math
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from discovery import ConfigurationError, Discovery, NoInstancesError, Status
from discovery.balancing.balancer import Balancer
from discovery.balancing.settings import STRATEGIES

WEIGHTS = st.lists(st.integers(0, 9), min_size=1, max_size=8).filter(any)
KEYS = [f"user-{number}" for number in range(600)]
few = settings(max_examples=15)


def weigh(bench, weights, scale=1.0):
    return [bench.list(port, weight=weight * scale) for port, weight in enumerate(weights, 1)]


def owners(bench):
    return {key: bench.balancer.choose("orders", key=key).port for key in KEYS}


@given(WEIGHTS, st.sampled_from([1e-6, 0.1, 1.0, 1e5]))
def test_round_robin_is_exact_in_every_cycle(make_bench, weights, scale):
    with make_bench() as bench:
        weigh(bench, weights, scale)
        cycle = sum(weights)
        ports = bench.ports(3 * cycle)
        for start in range(2 * cycle):
            assert Counter(ports[start : start + cycle]) == Counter(dict(enumerate(weights, 1)))


def test_round_robin_is_smooth(make_bench):
    with make_bench() as bench:
        weigh(bench, [10, 5, 5])
        assert max(len(list(run)) for _, run in itertools.groupby(bench.ports(200))) == 1


def test_fresh_callers_start_on_different_instances(make_bench):
    with make_bench(5) as bench:
        fresh = (Balancer(bench.discovery.client, bench.discovery.settings) for _ in range(60))
        assert {balancer.choose("orders").port for balancer in fresh} == {1, 2, 3, 4, 5}


def test_round_robin_is_exact_under_threads(make_bench):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with make_bench() as bench, ThreadPoolExecutor(8) as threads:
            weigh(bench, [1, 2, 2, 5])
            picked = Counter(itertools.chain(*threads.map(bench.ports, [1000] * 8)))
    finally:
        sys.setswitchinterval(interval)
    assert picked == {1: 800, 2: 1600, 3: 1600, 4: 4000}


def test_changes_to_the_list_starve_no_one(make_bench):
    with make_bench(4) as bench:
        picked = Counter()
        for turn in range(400):
            bench.list(1, metadata={"load": turn})
            picked.update(bench.ports(1))
        assert set(picked.values()) == {100}


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
@few
@given(WEIGHTS)
def test_idle_instances_get_calls_in_proportion_to_weight(make_bench, strategy, weights):
    with make_bench(strategy=strategy) as bench:
        weigh(bench, weights)
        picked = Counter(bench.ports(2000))
        for port, weight in enumerate(weights, 1):
            expected = 2000 * weight / sum(weights)
            assert abs(picked[port] - expected) <= 5 * math.sqrt(expected)


@few
@given(WEIGHTS)
def test_least_requests_levels_the_load_by_weight(make_bench, weights):
    with make_bench(strategy="least_requests") as bench:
        weigh(bench, weights)
        held = [bench.balancer.pick("orders").__enter__() for _ in range(3 * sum(weights))]
        load = Counter(pick.instance.port for pick in held)
        assert [load[port] / 3 for port in range(1, len(weights) + 1)] == weights


def timed_calls(bench, latencies, count):
    picked = Counter()
    for _ in range(count):
        with bench.balancer.pick("orders") as pick:
            picked[pick.instance.port] += 1
            bench.now += latencies.get(pick.instance.port, 0.01)
    return picked


def test_peak_ewma_shuns_a_slow_instance_until_it_recovers(make_bench):
    with make_bench(5, strategy="peak_ewma") as bench:
        picked = timed_calls(bench, {1: 0.1}, 1000)
        assert picked[1] < 15 and min(picked[port] for port in range(2, 6)) > 150
        bench.list(6), bench.list(1, weight=1.1)
        assert timed_calls(bench, {1: 0.1}, 200)[1] < 5, "what was learnt survives a change of the list"
        assert timed_calls(bench, {}, 5000)[1] > 300


def test_peak_ewma_does_not_favour_an_instance_that_fails_fast(make_bench):
    with make_bench(3, strategy="peak_ewma", eject_after=0) as bench:
        failures = 0
        for _ in range(300):
            with bench.balancer.pick("orders") as pick:
                if pick.instance.port == 1:
                    pick.failed()
                    failures += 1
                else:
                    bench.now += 0.01
        assert failures < 15


@few
@given(st.lists(st.integers(1, 4), min_size=2, max_size=8), st.data())
def test_removing_an_instance_moves_only_its_own_keys(make_bench, weights, data):
    with make_bench(strategy="consistent_hash") as bench:
        leaver = data.draw(st.sampled_from(weigh(bench, weights)))
        before = owners(bench)
        for port, count in Counter(before.values()).items():
            expected = len(KEYS) * weights[port - 1] / sum(weights)
            assert abs(count - expected) <= 0.15 * expected + 4 * math.sqrt(expected)
        bench.discovery.registry.deregister(leaver)
        after = owners(bench)
        assert {key for key in KEYS if before[key] != after[key]} == {
            k for k in KEYS if before[k] == leaver.port
        }
        bench.discovery.registry.register(leaver)
        assert owners(bench) == before


def test_every_process_hashes_alike(make_bench):
    program = """if True:
        from discovery import Discovery, Registration
        d = Discovery("memory://", strategy="consistent_hash")
        for port in 3, 1, 2:
            d.registry.register(Registration(service_id="orders", host="127.0.0.1", port=port))
        print([d.choose("orders", key=f"user-{number}").port for number in range(600)])
    """
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    with make_bench(3, strategy="consistent_hash") as bench:
        assert printed.strip() == str(list(owners(bench).values()))


def test_slow_start_ramps_up_only_a_newcomer(make_bench):
    with make_bench(1, slow_start=9) as bench:
        bench.ports(1)
        bench.list(2)
        shares = []
        for _ in range(3):
            shares.append(bench.ports(660).count(2))
            bench.now += 4.6
        assert shares == pytest.approx([60, 220, 330], abs=1)


CHANGES = st.tuples(
    st.integers(1, 6), st.sampled_from([None, 0, 1, 2, "down", "fail"]), st.sampled_from("ab")
)


@pytest.mark.parametrize("strategy", STRATEGIES)
@few
@given(st.lists(st.lists(CHANGES, min_size=1, max_size=3), max_size=10), st.booleans())
def test_after_any_changes_only_callable_instances_are_chosen(make_bench, strategy, rounds, layered):
    layers = {"zone": "a", "subset": 2, "splits": [{"key": "zone", "value": "b", "percent": 30}]}
    with make_bench(strategy=strategy, **layers if layered else {}) as bench:
        listed = {}
        for changes in rounds:
            for port, change, zone in changes:
                if change is None and port in listed:
                    bench.discovery.registry.deregister(listed.pop(port))
                elif change == "down":
                    listed[port] = bench.list(port, status=Status.DOWN)
                elif change == "fail":
                    bench.now += 0.6
                elif change is not None:
                    listed[port] = bench.list(port, weight=change, metadata={"zone": zone})
            expected = {
                each.to_instance() for each in listed.values() if each.weight and each.status is Status.UP
            }
            if not expected:
                with pytest.raises(NoInstancesError):
                    bench.ports(1)
                continue
            with bench.balancer.pick("orders", hint={"zone": "b"}) as pick:
                assert pick.instance in expected
                if change == "fail":
                    pick.failed(sent=False)
            assert {bench.balancer.choose("orders", key=key) for key in (None, "k") * 6} <= expected
            assert {member.instance for member in bench.balancer.service("orders").members()} == expected


def highest_port(members, key):
    return max(members, key=lambda member: member.instance.port)


def test_a_strategy_of_the_users_own(make_bench):
    with make_bench(3, services={"orders": {"strategy": f"{__name__}:highest_port"}}) as bench:
        assert bench.ports(3) == [3, 3, 3]
        bench.balancer.configure("orders", strategy=lambda members, key: members[int(key)])
        assert bench.ports(2, key="1") == [2, 2]
        bench.balancer.configure("orders", strategy=lambda members, key: None)
        with pytest.raises(TypeError, match="one of the members"):
            bench.ports(1)


def test_a_bad_strategy_is_named(make_bench):
    with pytest.raises(ConfigurationError, match=r"'strategy'.*least_requests"):
        Discovery("memory://", strategy="fastest")
    with (
        make_bench(1, strategy="nowhere:function") as bench,
        pytest.raises(ConfigurationError, match="nowhere"),
    ):
        bench.ports(1)
