"""The replication rules under orders of events that real processes rarely produce. No I/O, and no waiting."""

import random

import msgspec
import pytest

from discovery.model import ServiceInstance
from discovery.server.cluster.history import MAX_BYTES, History
from discovery.server.cluster.instances import Instances
from discovery.server.cluster.nodes import Nodes, Report
from discovery.server.cluster.replica import Change
from discovery.server.cluster.timing import GRACE, SETTLE
from discovery.server.leases import TICK_SECONDS
from discovery.server.state import Holder, Registry

TTL = 2


class World:
    """etcd, as a dict and a queue of events for each node."""

    def __init__(self):
        self.now, self.revision, self.keys = 0.0, 0, {}
        self.nodes = [SimulatedNode(self, number) for number in (1, 2, 3)]

    def commit(self, writes):
        """Each write is a section, a key, a value and a lease."""
        self.revision += 1
        events = [
            (section, Change(key, value, lease, self.revision)) for section, key, value, lease in writes
        ]
        for section, change in events:
            if change.value is None:
                del self.keys[section, change.key]
            else:
                self.keys[section, change.key] = change
        for node in self.nodes:
            if not node.stale:
                node.inbox.append(events)

    def expire(self, lease):
        self.nodes[lease - 1].land()
        self.commit([(*key, None, 0) for key, change in self.keys.items() if change.lease == lease])

    async def advance(self):
        self.now += TICK_SECONDS
        for node in self.nodes:
            await node.instances.leases.tick()
            node.instances.tick()

    def exchange(self):
        for _ in range(3):
            for node in self.nodes:
                node.read()
                node.write()


class SimulatedNode:
    def __init__(self, world, number):
        self.world, self.id, self.registry = world, number, Registry()
        self.nodes = Nodes(number, lambda: world.now)
        self.instances = Instances(self.registry, self.nodes, self, lambda: world.now, lambda: None)
        self.stale, self.since, self.inbox, self.known, self.writing = True, 0.0, [], {}, False
        self.in_flight = None

    @property
    def settled(self):
        return not self.stale and self.world.now > self.since + SETTLE

    def disconnect(self):
        self.stale, self.inbox, self.writing = True, [], False
        self.instances.done(failed=True)

    def connect(self):
        if not self.stale:
            return
        keys = self.world.keys
        self._apply([(key[0], change) for key, change in keys.items() if self.known.get(key) != change])
        self._apply([(key[0], Change(key[1], None, 0, 0)) for key in self.known.keys() - keys.keys()])
        self.stale, self.since = False, self.world.now
        report = msgspec.json.encode(Report(address=str(self.id), host_name="h"))
        self.world.commit([("nodes", b"%x" % self.id, report, self.id)])

    def read(self):
        events, self.inbox = [event for batch in self.inbox for event in batch], []
        self._apply(events)
        if self.writing and self.in_flight is None:
            self.writing = False
            self.instances.done(failed=False)

    def write(self):
        self.send()
        self.land()

    def send(self):
        if not self.stale and not self.writing:
            self.land()
            self.writing, self.in_flight = True, self.instances.plan(100)

    def land(self):
        """etcd carries out what was sent, even if the node has given it up."""
        writes, self.in_flight, keys = self.in_flight, None, self.world.keys
        if writes:
            self.world.commit(
                ("instances", each.key, each.value, each.owner)
                for each in writes
                if each.value or getattr(keys.get(("instances", each.key)), "lease", None) == each.owner
            )

    def _apply(self, events):
        for section, change in events:
            self.known[section, change.key] = change
            if change.value is None:
                del self.known[section, change.key]
        self.nodes.apply([change for section, change in events if section == "nodes"])
        self.instances.apply([change for section, change in events if section == "instances"])

    @property
    def ports(self):
        return {key: entry.instance.port for key, entry in self.registry.service("ns", "s").entries.items()}


class Client:
    """It holds one instance over a connection."""

    def __init__(self, name):
        self.name, self.node, self.holder, self.port = name, None, None, 0

    async def register(self, node, port):
        if node is not self.node:
            await self.crash()
            self.node, self.holder = node, Holder("connection")
        self.port = port
        node.registry.publish(self.holder, "ns", [self.instance])

    @property
    def instance(self):
        return ServiceInstance(service_id="s", instance_id=self.name, host="h", port=self.port)

    async def deregister(self, _):
        if self.node:
            self.node.registry.withdraw(self.holder, "ns", [("s", self.name)])
        await self.crash()

    async def crash(self):
        if self.node:
            self.node.registry.release(self.holder)
        self.node, self.port = None, 0

    async def renew(self, _):
        pass


class RestClient(Client):
    async def register(self, node, port):
        self.port = port
        await node.instances.leases.grant("ns", [self.instance], TTL)

    async def deregister(self, node):
        self.port = 0
        await node.instances.leases.revoke(("ns", "s", self.name))

    async def crash(self):
        self.port = 0

    async def renew(self, node):
        if self.port and not await node.instances.leases.renew(("ns", "s", self.name)):
            await self.register(node, self.port)


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in (0, 50)])
async def test_any_order_of_events_ends_with_every_node_listing_what_runs(seeds):
    for seed in seeds:
        dice, world = random.Random(seed), World()
        clients = [Client("a"), Client("b"), RestClient("r")]
        for step in range(1, 150):
            node, client = dice.choice(world.nodes), dice.choice(clients)
            match dice.choice("rrrwwwccgggdxntttDE"):
                case "r":
                    node.read()
                case "w":
                    node.write()
                case "c":
                    node.connect()
                case "g":
                    await client.register(node, step)
                case "d":
                    await client.deregister(node)
                case "x":
                    await client.crash()
                case "n":
                    await client.renew(node)
                case "t":
                    for _ in range(dice.choice([1, 1, 16])):
                        await world.advance()
                case "D":
                    node.disconnect()
                case "E":
                    node.disconnect()
                    world.expire(node.id)
        for node in world.nodes:
            node.connect()
        for _ in range(int((GRACE + 3 * SETTLE) / TICK_SECONDS)):
            await clients[-1].renew(dice.choice(world.nodes))
            world.exchange()
            await world.advance()
        world.exchange()
        running = {client.name: client.port for client in clients if client.port}
        listed = [node.ports for node in world.nodes]
        assert listed[0] == listed[1] == listed[2], seed
        # Of two grants that raced on different nodes, either may have won.
        assert listed[0] | {"r": 0} == running | {"r": 0} and listed[0].keys() == running.keys(), seed
        assert sum(node.instances.owned for node in world.nodes) == len(running), seed


@pytest.mark.parametrize("expired", [True, False])
async def test_an_instance_that_moves_while_nodes_recover_is_never_delisted(expired):
    for seed in range(200):
        dice, world, client = random.Random(seed), World(), Client("a")
        for node in world.nodes:
            node.connect()
        await client.register(dice.choice(world.nodes), 1)
        world.exchange()
        for node in world.nodes:
            node.disconnect()
            if expired:
                world.expire(node.id)
        closing, steps = [], []
        for _ in range(40):
            node = dice.choice(world.nodes)
            steps.append((node.id, step := dice.choice("rrrrssssllllccccmmxxDE")))
            match step:
                case "r":
                    node.read()
                case "s":
                    node.send()
                case "l":
                    node.land()
                case "c":
                    node.connect()
                case "D":
                    node.disconnect()
                case "E":
                    node.disconnect()
                    world.expire(node.id)
                case "m":
                    closing.append((client.node, client.holder))
                    client = Client("a")
                    await client.register(node, 1)
                case "x" if closing:
                    left, holder = closing.pop(0)
                    left.registry.release(holder)
            assert all(each.ports for each in world.nodes), (seed, steps)
        for left, holder in closing:
            left.registry.release(holder)
        for node in world.nodes:
            node.connect()
        for _ in range(int(3 * SETTLE / TICK_SECONDS)):
            for node in 3 * world.nodes:
                node.read()
                node.write()
                assert all(each.ports for each in world.nodes), (seed, steps)
            await world.advance()


def test_history_is_kept_for_its_time_unless_it_grows_too_large():
    history = History(100)
    assert [history.due(now, now + 1, 0) for now in (0, 50, 99, 100, 101, 150)] == [None] * 3 + [1, None, 51]
    assert history.due(151, 900, MAX_BYTES + 1) == 151
    assert History(0).due(0, 1, 0) is None
