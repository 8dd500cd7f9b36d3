"""Whatever happens to nodes and to etcd, no call fails and no live instance is delisted."""

import time

import pytest

from discovery import Registration
from discovery.errors import RegistryUnavailableError
from discovery.server.cluster.timing import GRACE, LEASE, SETTLE
from tests.cluster.fleet import Fleet, random_faults
from tests.cluster.harness import Watcher
from tests.support import wait_until

SPLIT = {"key": "version", "value": "2", "percent": 5}


def test_killing_two_nodes():
    with Fleet() as fleet:
        a, b, survivor = fleet.cluster
        stranded = fleet.add_owner(a)
        a.call("POST", "/v1/services/rest/instances", {"instance_id": "r", "host": "h", "port": 9, "ttl": 60})
        fleet.agree()
        with fleet.killed(a, b):
            killed_at = time.monotonic()
            fleet.remove_owner(stranded)
            survivor.call("PUT", "/v1/services/other/splits", SPLIT)
            # Once this has gone, so has everything that nobody claimed.
            wait_until(lambda: stranded not in survivor.listed("idle"), 60)
            assert time.monotonic() - killed_at > LEASE
            assert len(survivor.members) == 1
        fleet.assert_unharmed()
        assert b.call("PUT", "/v1/services/rest/instances/r/lease") == {"ttl": 60}
        assert a.call("GET", "/v1/services/other")["policy"]["splits"] == [SPLIT]


def test_restarting_all_nodes_in_turn():
    with Fleet() as fleet:
        # It stands for a Nacos client that is slow to register again.
        slow = fleet.cluster.nacos_client(fleet.cluster.nodes[0])
        slow.registry.register(Registration(service_id="slow", host="h", port=9))
        for node in fleet.cluster:
            stranded = fleet.add_owner(node)
            fleet.agree()
            with fleet.stopped(node):
                fleet.remove_owner(stranded)
                slow.close()
            fleet.cluster.wait_until_whole()
            assert node.listed("slow")
        fleet.assert_unharmed()


def test_pausing_a_node_briefly_and_then_past_its_lease():
    with Fleet() as fleet:
        a, b, _ = fleet.cluster
        with fleet.paused(b):
            time.sleep(SETTLE)
        with fleet.paused(a):
            wait_until(lambda: "silent" in [each["state"] for each in b.members])
            wait_until(lambda: len(b.members) == 2, 60)
        fleet.cluster.wait_until_whole()
        fleet.remove_owner(fleet.add_owner(a))
        fleet.assert_unharmed()


def test_stopping_etcd_for_a_minute():
    with Fleet() as fleet:
        a, b, _ = fleet.cluster
        departing = fleet.add_owner(a)
        watchers = [Watcher(fleet.cluster.client(node), "idle") for node in fleet.cluster]
        fleet.agree()
        # Frozen, it wakes to find every lease expired; a restart would have renewed them.
        with fleet.paused(fleet.etcd):
            stopped_at = time.monotonic()
            wait_until(lambda: all(watcher.snapshot.stale for watcher in watchers))
            newcomer = fleet.add_owner(b)
            fleet.remove_owner(departing)
            assert newcomer in b.listed("idle") and departing not in a.listed("idle")
            assert b.request("GET", "/v1/services/idle/instances").headers["X-Discovery-Stale"] == "true"
            with pytest.raises(RegistryUnavailableError, match="cut off from etcd"):
                a.call("PUT", "/v1/services/other/splits", SPLIT)
            time.sleep(60 - (time.monotonic() - stopped_at))
        fleet.assert_unharmed()
        wait_until(lambda: not any(watcher.snapshot.stale for watcher in watchers))
        assert not a.call("GET", "/v1/services/other")["policy"].get("splits")


def test_partitioning_one_node_from_everything_and_another_from_etcd():
    with Fleet(lan=True) as fleet:
        isolated, cut_off, whole = fleet.cluster
        fleet.add_owner(cut_off)  # it knows no other node
        stranded = fleet.add_owner(isolated)
        fleet.agree()
        with (
            fleet.partitioned(isolated, only_from_etcd=False),
            fleet.partitioned(cut_off, only_from_etcd=True),
        ):
            fleet.remove_owner(stranded)
            wait_until(lambda: cut_off.health == "stale")
            wait_until(lambda: stranded not in whole.listed("idle"), 2 * (LEASE + GRACE))
            time.sleep(SETTLE)
            assert sum(each["holder"] == "connection" for each in cut_off.instances("idle")) == 1
            assert fleet.add_owner(cut_off) in cut_off.listed("idle")
        fleet.assert_unharmed()


def test_a_random_sequence_of_faults_ends_in_agreement():
    with Fleet(lan=True) as fleet:
        random_faults(fleet, seed=1, rounds=3)
        assert fleet.traffic.failures == []
