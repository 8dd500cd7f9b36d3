"""A cluster with real apps, steady calls between them, and the faults that can strike it."""

import contextlib
import itertools
import random
import time

from discovery import DiscoveryError, Registration
from discovery.errors import RegistryUnavailableError
from tests.cluster.harness import Nodes, Watcher
from tests.support import Process, wait_until
from tests.support.etcd import Etcd
from tests.support.namespaces import Lan
from tests.support.rolling import FASTAPI, GUNICORN, App, Traffic


class Fleet(contextlib.ExitStack):
    """Two apps serve `orders`. Every node also has clients, which each hold and watch an `idle`."""

    def __init__(self, lan=False):
        """With `lan`, etcd and each node have a host of their own, and this thread moves to a fifth."""
        super().__init__()
        self._lan, self._numbers = lan, itertools.count()
        self.owners, self.watchers, self._removed = {}, [], set()

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self._start()
            undo.pop_all()
        return self

    def _start(self):
        hosts, etcd_at = [None] * 3, {"spawn": Process}
        if self._lan:
            lan = self.enter_context(Lan())
            *hosts, etcd_host, own_host = (lan.host() for _ in range(5))
            etcd_at = {"host": etcd_host.address, "spawn": etcd_host.spawn}
            self.enter_context(own_host.entered())
        self.etcd = self.enter_context(Etcd(**etcd_at))
        self.cluster = cluster = self.enter_context(Nodes(self.etcd, hosts=hosts, nacos=True))
        env = {"DISCOVERY_ADVERTISE_HOST": "127.0.0.1"}
        apps = [
            self.enter_context(App(command, cluster.url, "orders", env))
            for command in (f"{GUNICORN} flask_app:app", FASTAPI)
        ]
        self.spread_clients()
        # These cannot move, so they see whatever their node shows, even for a moment.
        self.watchers += [Watcher(cluster.client(node), "idle") for node in cluster]
        caller = cluster.client(retries=0)
        self.watchers.append(orders := Watcher(caller, "orders"))
        apps[0].wait_for(lambda: len(orders.ids) == len(apps), 90, "the apps to be listed")
        self.orders = orders.ids
        nacos = cluster.nacos_client()
        nacos.registry.register(Registration(service_id="legacy", host="h", port=9))
        self.watchers += [Watcher(nacos, "orders"), legacy := Watcher(caller, "legacy")]
        self.legacy = wait_until(lambda: legacy.ids)
        self.traffic = self.enter_context(Traffic(caller, "orders", rate=15, callers=1))

    def add_owner(self, node=None):
        """A client that knows every node, or just this one. Returns its instance's id."""
        name, client = f"idle-{next(self._numbers)}", self.cluster.client(node)
        try:
            client.registry.register(Registration(service_id="idle", instance_id=name, host="h", port=9))
        except DiscoveryError:
            client.close()
            raise
        self.owners[name] = client
        return name

    def spread_clients(self):
        """Add clients until each node holds an instance."""
        while not all(self._holds_any(node) for node in self.cluster):
            self.watchers.append(Watcher(self.owners[self.add_owner()], "idle"))
        self.cluster.agree("idle", self.owners)

    def _holds_any(self, node):
        return any(each["holder"] == "connection" for each in node.instances("idle"))

    def remove_owner(self, name):
        self._removed.add(name)
        self.owners.pop(name).close()

    def agree(self, timeout=20):
        self.cluster.agree("idle", self.owners, timeout)
        self.cluster.agree("orders", self.orders, timeout)
        self.cluster.agree("legacy", self.legacy, timeout)

    def assert_unharmed(self):
        """No call failed, and no subscriber lost sight of an instance that still runs."""
        self.agree()
        self.traffic.wait_for_more()
        assert self.traffic.failures == [], self.traffic.failures
        assert len(self.traffic.answers) == len(self.orders)
        flaps = [set(watcher.left) - self._removed for watcher in self.watchers]
        assert not any(flaps), flaps

    # Faults. Each lasts for a `with` block.

    @contextlib.contextmanager
    def killed(self, *nodes):
        for node in nodes:
            node.kill()
        yield
        self._restart(*nodes)

    @contextlib.contextmanager
    def stopped(self, node):
        node.stop()
        yield
        self._restart(node)

    def _restart(self, *nodes):
        for node in nodes:
            node.process = node.launch()
        for node in nodes:
            node.process.wait_for(lambda node=node: node.health)

    @contextlib.contextmanager
    def paused(self, server):
        server.freeze()
        yield
        server.thaw()

    @contextlib.contextmanager
    def without_etcd(self):
        self.etcd.kill()
        yield
        self.etcd.start()

    @contextlib.contextmanager
    def partitioned(self, node, *, only_from_etcd):
        peer = self.etcd.address.partition(":")[0] if only_from_etcd else "0.0.0.0/0"
        node.host.nft(
            f"table ip cut {{ chain incoming {{ type filter hook input priority 0; ip saddr {peer} drop; }}\n"
            f"chain outgoing {{ type filter hook output priority 0; ip daddr {peer} drop; }}\n}}"
        )
        yield
        node.host.nft("delete table ip cut")


def random_faults(fleet, seed, rounds):
    """Strike with two faults at a time while instances come and go and operators act.

    Returns the seconds from each healing until all nodes agreed with what is running.
    """
    dice, cluster, acknowledged, delays = random.Random(seed), fleet.cluster, set(), []
    of_a_node = [
        fleet.killed,
        fleet.stopped,
        fleet.paused,
        lambda node: fleet.partitioned(node, only_from_etcd=True),
        lambda node: fleet.partitioned(node, only_from_etcd=False),
    ]
    of_etcd = [lambda _: fleet.without_etcd(), lambda _: fleet.paused(fleet.etcd)]

    def act(node, service):
        with contextlib.suppress(RegistryUnavailableError):
            if node.request(
                "PUT", f"/v1/services/{service}/strategy", {"strategy": "random"}, timeout=0.5
            ).ok:
                acknowledged.add(service)
        if len(fleet.owners) > 3:
            fleet.remove_owner(dice.choice(sorted(fleet.owners)))
        with contextlib.suppress(RegistryUnavailableError):
            fleet.add_owner()

    for number in range(rounds):
        faults = [dice.choice(of_a_node), dice.choice(of_a_node + 2 * of_etcd)]
        with contextlib.ExitStack() as stack:
            for step, (fault, node) in enumerate(zip(faults, dice.sample(cluster.nodes, 2), strict=True)):
                act(node, f"before-{number}-{step}")
                stack.enter_context(fault(node))
                act(dice.choice(cluster.nodes), f"during-{number}-{step}")
                time.sleep(dice.uniform(0, 3))
        healed = time.monotonic()
        fleet.agree()
        delays.append(time.monotonic() - healed)
        for node, service in itertools.product(cluster, acknowledged):
            assert node.call("GET", f"/v1/services/{service}")["policy"]["strategy"] == "random"
        wait_until(lambda: all(node.own_row["state"] == "serving" for node in cluster))
    assert acknowledged
    return delays
