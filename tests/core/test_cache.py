import logging
import os
import stat
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from discovery import (
    AuthError,
    ClosedError,
    Discovery,
    Policy,
    RegistryUnavailableError,
    Status,
    ValidationError,
)
from discovery.cache import client, feeds, follower, saver
from discovery.cache.state import ServiceState
from tests.core.manual import ManualBackend, instance, record
from tests.support import wait_until

DOWN = RegistryUnavailableError("down")


def ports(discovery):
    return sorted(each.port for each in discovery.client.get_instances("orders"))


def stale(discovery):
    return discovery.client.snapshot("orders").stale


def reconnect(backend, *listed):
    """Break the watch, and wait for the next one to bring its first list."""
    old = backend.sink()
    backend.holding(*listed)
    old.fail(DOWN)
    wait_until(lambda: backend.sinks.get("orders") not in (None, old))


def test_unknown_empty_and_unreachable_are_different_answers():
    backend = ManualBackend()
    with Discovery(backend) as discovery:
        assert not discovery.client.snapshot("orders").known
        backend.sink().update([instance(1, status=Status.DOWN)], ())
        assert discovery.client.snapshot("orders").known
        assert ports(discovery) == []
        backend.error = DOWN
        with pytest.raises(RegistryUnavailableError):
            discovery.client.get_instances("billing")
        for name in ("", "*", "\ud800", None):
            with pytest.raises(ValidationError, match="service_id"):
                discovery.client.get_instances(name)
    with pytest.raises(ClosedError):
        discovery.client.get_instances("orders")


def test_an_outage_keeps_the_list_marks_it_stale_and_logs_once(caplog):
    backend = ManualBackend().holding(1)
    with Discovery(backend) as discovery, caplog.at_level(logging.INFO, "discovery"):
        assert (ports(discovery), stale(discovery)) == ([1], False)
        backend.error = DOWN
        backend.sink().fail(DOWN)
        wait_until(lambda: backend.watch_count > 3)
        assert (ports(discovery), stale(discovery)) == ([1], True)
        backend.error = None
        wait_until(lambda: not stale(discovery))
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]


def test_a_missing_instance_is_held_back_for_a_bounded_time():
    backend = ManualBackend(hold_back=1).holding(1, 2)
    with Discovery(backend) as discovery:
        seen = []
        discovery.client.subscribe("orders", seen.append)
        reconnect(backend)
        backend.sink().update([instance(1)], ())
        wait_until(lambda: len(seen) > 1 and not seen[-1].stale)
    assert [(len(each.instances), each.stale) for each in seen] == [(2, False), (2, True), (1, False)]


def test_a_drain_or_a_removal_wins_over_holding_back():
    backend = ManualBackend().holding(1, 2, 3, 4)
    with Discovery(backend) as discovery:
        ports(discovery)
        reconnect(backend)
        backend.sink().update([instance(1, status=Status.OUT_OF_SERVICE)], [instance(2).instance_id])
        backend.sink().update([instance(3, instance_id="new", status=Status.OUT_OF_SERVICE)], ())
        assert (ports(discovery), stale(discovery)) == ([4], True)


def test_whole_lists_on_a_live_watch_keep_only_what_is_held_back():
    backend = ManualBackend().holding(1, 2)
    with Discovery(backend) as discovery:
        ports(discovery)
        reconnect(backend)
        backend.sink().replace([instance(1)])
        assert ports(discovery) == [1, 2]
        backend.sink().replace([])
        assert ports(discovery) == [2]


def test_a_backend_without_watches_is_polled():
    backend = ManualBackend(watches=False)
    with Discovery(backend) as discovery:
        sizes = {}
        discovery.client.subscribe("*", lambda new: sizes.update({new.service_id: len(new.instances)}))
        backend.holding(1)
        wait_until(lambda: sizes == {"orders": 1})
        backend.holding()
        wait_until(lambda: sizes == {"orders": 0})


def test_a_slow_reread_finds_what_a_watch_missed(monkeypatch):
    monkeypatch.setattr(follower, "REREAD_SECONDS", 0.05)
    backend = ManualBackend(hold_back=60).holding(1)
    with Discovery(backend) as discovery:
        assert ports(discovery) == [1]
        backend.holding(2)
        wait_until(lambda: ports(discovery) == [2])


def test_a_fault_in_a_backend_does_not_end_the_watch():
    backend = ManualBackend().holding(1)
    with Discovery(backend) as discovery:
        ports(discovery)
        backend.error = KeyError("a vendor's")
        backend.sink().fail(DOWN)
        wait_until(lambda: backend.watch_count > 2)
        backend.error = None
        wait_until(lambda: not stale(discovery))


def test_a_backend_can_be_subscribed_to_without_the_facade():
    seen = []
    with ManualBackend().holding(1).subscribe("orders", seen.append):
        assert wait_until(lambda: seen)[0].instances == (instance(1),)


def test_names_that_nobody_has_are_forgotten(monkeypatch):
    monkeypatch.setattr(client, "TIDY_SECONDS", 0.05)
    backend = ManualBackend().holding(1)
    with Discovery(backend) as discovery, discovery.client.subscribe("later", lambda snapshot: None):
        for name in ("orders", "odrers"):
            discovery.client.get_instances(name)
        wait_until(lambda: backend.sinks.keys() == {"orders", "later"})


def test_a_slow_or_raising_listener_harms_no_other():
    backend, release = ManualBackend(), threading.Event()
    slow, quick, exits = [], [], []
    with Discovery(backend) as discovery:
        discovery.client.subscribe("orders", lambda new: release.wait(20) and slow.append(len(new.instances)))
        discovery.client.subscribe("orders", lambda new: len(new.instances) < 3 and 1 / 0)
        discovery.client.subscribe("orders", lambda new: exits.append(new) or len(exits) > 1 or sys.exit())
        discovery.client.subscribe("orders", lambda new: quick.append(len(new.instances)))
        for port in range(1, 1001):
            backend.sink().update([instance(port)], ())
        wait_until(lambda: quick[-1:] == [1000] and len(exits) > 1)
        release.set()
        wait_until(lambda: slow[-1:] == [1000])
    assert quick == sorted(quick)
    assert slow == sorted(slow)
    assert len(slow) < 300


def test_a_listener_that_would_never_run_is_refused():
    async def coroutine_function(snapshot):
        pass

    with Discovery(ManualBackend()) as discovery:
        for listener in (None, coroutine_function):
            with pytest.raises(ValidationError, match="listener"):
                discovery.client.subscribe("orders", listener)


def test_a_subscription_made_during_an_outage_delivers_afterwards():
    backend, seen = ManualBackend().holding(1), []
    backend.error = DOWN
    with Discovery(backend) as discovery, discovery.client.subscribe("orders", seen.append):
        assert seen == []
        backend.error = None
        assert wait_until(lambda: seen)[0].instances == (instance(1),)


LISTS = st.lists(st.builds(instance, st.integers(1, 5), status=st.sampled_from([Status.UP, Status.DOWN])))


@given(st.lists(st.tuples(st.sampled_from(["list", "reconnect", "change", "release"]), LISTS, LISTS)))
def test_each_snapshot_is_the_last_plus_its_delta(steps):
    state, replica = ServiceState("orders"), {}
    for kind, listed, gone in steps:
        if kind == "release":
            snapshot = state.release()
        elif kind == "change":
            snapshot = state.update(listed, [each.instance_id for each in gone], None, False)
        else:
            snapshot = state.replace(listed, None, False, hold_back=kind == "reconnect")
        if snapshot:
            for each in snapshot.removed:
                del replica[each.instance_id]
            replica |= {each.instance_id: each for each in snapshot.changed}
            assert set(snapshot.all_instances) == set(replica.values())
            assert set(snapshot.instances) == {each for each in replica.values() if each.status is Status.UP}
            assert snapshot.stale == bool(state.held)


def test_a_name_with_capitals_is_found_just_after_the_registry_came_back_empty():
    capitals = record(1).replace(service_id="Orders")
    with Discovery(ManualBackend()) as earlier:
        earlier.backend.register(capitals)
        earlier.choose("Orders")
    backend = ManualBackend()
    threading.Thread(target=lambda: backend.sink("Orders").update([capitals.to_instance()], ())).start()
    with Discovery(backend) as discovery:
        assert discovery.balancer.service_at("orders").name == "Orders"


class TestOnDisk:
    @pytest.fixture(autouse=True)
    def saved(self):
        backend = ManualBackend("manual://a").holding(1)
        with Discovery(backend) as discovery:
            ports(discovery)
            backend.sink().update((), (), policy=Policy(strategy="random"))
        (path,) = Path(os.environ["DISCOVERY_CACHE_DIR"]).glob("*/*")
        return path

    def cold_start(self, url="manual://a", error=DOWN, **settings):
        backend = ManualBackend(url, **settings)
        backend.error = error
        with Discovery(backend) as discovery:
            return discovery.client.snapshot("orders")

    def test_a_cold_start_in_an_outage_uses_it(self, saved):
        snapshot = self.cold_start()
        assert (snapshot.instances, snapshot.stale, snapshot.policy.strategy) == (
            (instance(1),),
            True,
            "random",
        )
        assert stat.S_IMODE(saved.stat().st_mode) == 0o600

    def test_a_first_list_and_the_last_before_an_outage_are_saved_at_once(self, saved, monkeypatch):
        monkeypatch.setattr(saver, "LATER_SECONDS", 3600)
        backend = ManualBackend("manual://a").holding(2)
        with Discovery(backend) as discovery:
            ports(discovery)
            wait_until(lambda: self.cold_start().instances == (instance(2),))
            backend.sink().update([instance(3)], ())
            backend.error = DOWN
            backend.sink().fail(DOWN)
            wait_until(lambda: len(self.cold_start().instances) == 2)

    def test_a_working_registry_is_believed_over_it(self):
        assert self.cold_start(error=None, timeout=2).instances == ()

    def test_a_start_just_after_the_registry_came_back_empty_waits_for_the_providers(self, monkeypatch):
        monkeypatch.setattr(feeds, "RETURN_SECONDS", 60)
        backend = ManualBackend("manual://a", timeout=60)
        threading.Thread(target=lambda: backend.sink().update([instance(2)], ())).start()
        with Discovery(backend) as discovery:
            assert (ports(discovery), stale(discovery)) == ([2], False)

    @pytest.mark.parametrize(
        "other", [{"url": "manual://b"}, {"namespace": "b"}, {"token": "b"}, {"disk_cache": False}]
    )
    def test_it_is_for_one_registry_namespace_and_login(self, other):
        with pytest.raises(RegistryUnavailableError):
            self.cold_start(**other)

    def test_it_is_not_used_after_a_refused_login(self):
        with pytest.raises(AuthError):
            self.cold_start(error=AuthError("no"))

    def test_it_expires_and_using_it_does_not_renew_it(self, saved):
        os.utime(saved, (hour_ago := saved.stat().st_mtime - 3600, hour_ago))
        assert self.cold_start().instances
        with pytest.raises(RegistryUnavailableError):
            self.cold_start(cache_max_age=60)

    @pytest.mark.parametrize("damage", [lambda text: text[:20], lambda text: text.replace(":1,", ":2,", 1)])
    def test_a_damaged_or_newer_file_is_ignored(self, saved, damage):
        saved.write_text(damage(saved.read_text()))
        with pytest.raises(RegistryUnavailableError):
            self.cold_start()

    def test_a_folder_that_cannot_be_written_is_not_fatal(self, saved, caplog):
        with Discovery(ManualBackend(cache_dir=saved / "below-a-file").holding(1)) as discovery:
            assert ports(discovery) == [1]
        assert "cache_dir" in caplog.text
