from collections import Counter

import msgspec
import pytest

from discovery import NoInstancesError, Policy, Split
from discovery.balancing.balancer import Balancer
from discovery.balancing.call import Call
from discovery.balancing.events import Outcome

V2 = {"version": "v2"}


def split(percent):
    return [{"key": "version", "value": "v2", "percent": percent}]


def eject(bench, *ports):
    for port in ports:
        others = [each for each in bench.discovery.client.get_instances("orders") if each.port != port]
        with bench.balancer.pick("orders", avoid=others) as pick:
            pick.failed(sent=False)


class Governed:
    """A cache whose snapshots carry an operator's policy."""

    def __init__(self, bench, **policy):
        snapshot = bench.discovery.client.snapshot("orders")
        self.set(snapshot, **policy)
        bench.balancer = Balancer(self, bench.discovery.settings)

    def set(self, snapshot=None, **policy):
        last = snapshot or self._snapshot
        self._snapshot = msgspec.structs.replace(last, policy=Policy(**policy), revision=last.revision + 1)

    def peek(self, service_id):
        return self._snapshot

    snapshot = peek


def test_the_same_zone_comes_first(make_bench):
    with make_bench(zone="a") as bench:
        for port, zone in enumerate("aabc", 1):
            bench.list(port, metadata={"zone": zone})
        assert set(bench.ports(10)) == {1, 2}
        eject(bench, 1)
        assert set(bench.ports(10)) == {2}
        eject(bench, 2)
        assert set(bench.ports(10)) == {3, 4}
        bench.now += 2
        assert set(bench.ports(10)) == {1, 2}


def test_a_thin_zone_spills_over_in_proportion(make_bench):
    with make_bench(3, zone="a", zone_min_instances=4) as bench:
        bench.list(4, metadata={"zone": "a"})
        assert bench.ports(400).count(4) == pytest.approx(100, abs=3)


def test_match_is_strict_and_a_hint_is_not(make_bench):
    with make_bench(2, services={"orders": {"match": V2}}) as bench:
        with pytest.raises(NoInstancesError, match="`match`"):
            bench.ports(1)
        bench.list(3, metadata=V2), bench.list(4, metadata=V2 | {"tier": "gold"})
        assert set(bench.ports(6)) == {3, 4}
        assert set(bench.ports(6, hint={"tier": "gold"})) == {4}
        for number in range(100):
            assert set(bench.ports(2, hint={"tier": str(number)})) == {3, 4}
        bench.ports(1, hint={"tier": "gold"})
        bench.list(3, metadata=V2 | {"tier": "gold"}), bench.list(4, metadata=V2)
        assert set(bench.ports(6, hint={"tier": "gold"})) == {3}


def test_a_subset_is_stable_and_refills(make_bench):
    with make_bench(50, subset=5) as bench:
        subset = set(bench.ports(50))
        assert len(subset) == 5
        outsider = next(each for each in bench.listed if each.port not in subset)
        bench.discovery.registry.deregister(outsider)
        assert set(bench.ports(50)) == subset
        eject(bench, lost := min(subset))
        refilled = set(bench.ports(50))
        assert len(refilled) == 5 and subset - refilled == {lost}
        other = Balancer(bench.discovery.client, bench.discovery.settings)
        assert {other.choose("orders").port for _ in range(5)} != subset


@pytest.mark.parametrize("canaries", [1, 20])
def test_a_split_takes_its_share_however_many_replicas_it_has(make_bench, canaries):
    with make_bench(3, splits=split(5)) as bench:
        assert set(bench.ports(9)) == {1, 2, 3}
        for port in range(100, 100 + canaries):
            bench.list(port, metadata=V2)
        assert sum(port >= 100 for port in bench.ports(2000)) == pytest.approx(100, abs=3)
        sides = [{port >= 100 for port in bench.ports(4, key=str(key))} for key in range(200)]
        assert Counter(map(frozenset, sides)).keys() == {frozenset([True]), frozenset([False])}


def test_a_full_split_falls_back_on_the_rest(make_bench):
    with make_bench(1, splits=split(100)) as bench:
        bench.list(2, metadata=V2)
        assert set(bench.ports(20)) == {2}
        eject(bench, 2)
        assert set(bench.ports(20)) == {1}


def test_a_split_of_zero_gets_nothing_while_any_other_exists(make_bench):
    with make_bench(1, splits=split(0)) as bench:
        bench.list(2, metadata=V2)
        call = Call(bench.balancer.service("orders"), "GET", {}.get, 0, None)
        assert call.begin().port == 1
        assert not call.failed(OSError(), Outcome.UNREACHABLE)
        assert set(bench.ports(20) + bench.ports(5, hint=V2)) == {1}
        bench.discovery.registry.deregister(bench.listed[0])
        assert bench.ports(1) == [2]


def test_a_filter_of_the_users_own_runs_once_for_each_list(make_bench):
    runs = []

    def even(instances):
        runs.append(len(instances))
        return (each for each in instances if each.port % 2 == 0)

    with make_bench(4) as bench:
        bench.balancer.configure(filters=[even])
        assert set(bench.ports(8)) == {2, 4}
        bench.list(6)
        assert set(bench.ports(8)) == {2, 4, 6}
    assert runs == [4, 5]


def test_an_operators_policy_applies_at_once(make_bench):
    with make_bench(2) as bench:
        bench.list(3, metadata=V2)
        cache = Governed(bench, strategy="consistent_hash")
        assert len(set(bench.ports(9, key="k"))) == 1
        cache.set(splits=(Split("version", "v2", 0),))
        assert Counter(bench.ports(10)) == {1: 5, 2: 5}
        cache.set()
        assert set(bench.ports(3)) == {1, 2, 3}


def test_the_callers_own_settings_win(make_bench):
    with make_bench(2, strategy="round_robin", splits=split(100)) as bench:
        bench.list(3, metadata=V2), bench.list(4, metadata=V2)
        Governed(bench, strategy="consistent_hash", splits=(Split("version", "v2", 0),))
        assert set(bench.ports(2, key="k")) == {3, 4}


@pytest.mark.parametrize("strategy", ["newer", "os:abort"])
def test_a_registrys_unknown_strategy_is_ignored(make_bench, caplog, strategy):
    with make_bench(2) as bench:
        Governed(bench, strategy=strategy)
        assert Counter(bench.ports(10)) == {1: 5, 2: 5}
    assert caplog.text.count("unknown strategy") == 1
