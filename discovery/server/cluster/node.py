"""The part that makes a server one node of a cluster."""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import aiohttp
import msgspec
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from discovery.errors import DiscoveryError
from discovery.server.part import Part

from .etcd import put
from .history import History
from .instances import Instances
from .nodes import Node, Nodes, Report
from .options import EtcdOptions, advertised_address
from .session import Session
from .store import EtcdStore
from .timing import HEARTBEAT
from .writer import Writer

if TYPE_CHECKING:
    from discovery.server.app import Server

logger = logging.getLogger("discovery.cluster")

TICK = 0.25
LAG_WORTH_REPORTING = 0.05


class Cluster(Part):
    def __init__(self, server: "Server") -> None:
        super().__init__(server)
        self._options = EtcdOptions.parse(server.options.etcd or "")
        advertised_address(server.options.advertise, server.options.host, server.port)  # refuse a bad one now
        self._session = session = Session(self._options)
        self._replica, self._id = session.replica, session.node_id
        self._nodes = Nodes(self._id, time.monotonic)
        self._work = asyncio.Event()
        self._instances = Instances(server.registry, self._nodes, session, time.monotonic, self._work.set)
        self._history = History(self._options.history)
        self._state = "joining"
        self._replaced_predecessors = self._compaction_failed = False
        self._shown: object = None

        # In the order of both listing and applying: no instance is shown before its governance is known.
        server.store = EtcdStore(session)
        self._own_key = self._replica.section("nodes", self._nodes.apply) + b"%016x" % self._id
        self._writer = self._instances.leases.ordering = Writer(session, self._instances)
        self._replica.on_followed = server.websocket.pusher.hurry
        session.jobs += [self._publish, self._watch_nodes, self._compact]

        server.operations.leases = self._instances.leases
        server.governance.await_instance = self._await_instance
        server.persistent.is_mine = lambda key: session.stale or self._nodes.is_mine("/".join(key))
        server.summary["cluster"] = self.describe
        server.metrics.register(_Metrics(self))
        server.every(TICK, self._tick)
        server.every(HEARTBEAT, self._ask_missing_nodes)

    async def hand_over(self) -> None:
        """Write what is pending. The lease stays, and keeps the instances listed while their owners move."""
        if self._id in self._nodes.members and not self._session.stale:
            with contextlib.suppress(DiscoveryError, TimeoutError):
                async with asyncio.timeout(2):
                    while self._instances.backlog:
                        await asyncio.sleep(0.01)
                    self._state = "left"
                    await self._write_report()

    async def _await_instance(self, key: tuple[str, str, str]) -> None:
        """A registration over a connection is acknowledged a moment before the other nodes have it."""
        for _ in range(50):
            if self._session.stale or key[2] in self.server.registry.service(*key[:2]).entries:
                return
            await asyncio.sleep(0.01)

    # Jobs that run while etcd is in reach

    async def _publish(self) -> None:
        """Write a change at once. What arrives meanwhile goes into the next batch."""
        if self._id not in self._nodes.members:
            self._state = "joining"
            await self._write_report()
        if not self._replaced_predecessors:  # only once, or two nodes given one address would take turns
            for predecessor in self._nodes.predecessors(self._report()):
                self._instances.inherit(predecessor)
                await self._writer.flush()
                await self._session.etcd.revoke(predecessor)
            self._replaced_predecessors = True
        while True:
            self._work.clear()
            await self._writer.flush()
            if self._state == "joining" and not self.server.registry.refusal:
                self._state = "serving"
                await self._write_report()
            await self._work.wait()

    async def _watch_nodes(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT)
            for node_id, node in list(self._nodes.members.items()):
                if node_id != self._id:
                    node.silence = await self._session.etcd.silence(node_id)
            if own := self._nodes.members.get(self._id):
                now = self._report()
                same = msgspec.structs.replace(now, lag=own.report.lag) == own.report
                if not same or abs(now.lag - own.report.lag) > LAG_WORTH_REPORTING:
                    await self._write_report()

    async def _compact(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            revision = self._history.due(time.monotonic(), self._replica.revision, self._replica.bytes_seen)
            if revision and self._nodes.is_mine("compaction"):
                try:
                    await self._session.etcd.compact(revision)
                    self._compaction_failed = False
                except DiscoveryError as error:
                    if not self._compaction_failed:
                        logger.warning("could not compact etcd's history, which will grow: %s", error)
                    self._compaction_failed = True

    async def _write_report(self) -> None:
        await self._replica.write([put(self._own_key, msgspec.json.encode(self._report()), self._id)])

    # Jobs that always run

    async def _tick(self) -> None:
        self.server.registry.set_stale(self._session.stale)
        self._instances.tick()
        if self._state == "joining":  # the server is ready now, which `_publish` has yet to report
            self._work.set()
        if (shown := [(node.report, node.state) for node in self._nodes.members.values()]) != self._shown:
            self._shown = shown
            self.server.registry.touch()

    async def _ask_missing_nodes(self) -> None:
        """A node that has lost only etcd still has its clients, which may know no other node."""
        missing = self._instances.missing_nodes & self._nodes.ended.keys()
        await asyncio.gather(*map(self._ask, missing))

    async def _ask(self, node_id: int) -> None:
        report = self._nodes.ended[node_id][1]
        url = f"{'https' if report.tls else 'http'}://{report.address}/healthz"
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(2 * HEARTBEAT)) as http,
                http.get(url, ssl=self._probe_context(), allow_redirects=False) as response,
            ):
                if b'"stale"' in await response.content.read(1000):
                    self._instances.keep_orphans(node_id)

    def _probe_context(self) -> ssl.SSLContext:
        # The question holds no secret, and a false answer can only delay a removal.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if (options := self.server.options).tls_cert and options.tls_client_ca:
            context.load_cert_chain(options.tls_cert, options.tls_key)
        return context

    # What operators see

    def _report(self) -> Report:
        server = self.server
        return Report(
            address=advertised_address(server.options.advertise, server.options.host, server.port),
            host_name=socket.gethostname(),
            tls=bool(server.tls),
            state=self._state,
            # Of the HTTP sockets, only WebSockets: the others come and go with each request.
            clients=server.operations.connections - len(server.links.all) + len(server.websocket.connections),
            instances=self._instances.owned,
            lag=round(self._replica.lag, 4),
        )

    def describe(self) -> dict[str, Any]:
        nodes = self._nodes.members | {self._id: Node(self._report())}
        return {
            "etcd": self._session.etcd.endpoint,
            "problem": self._session.problem,
            "backlog": self._instances.backlog,
            "nodes": [
                {
                    "id": f"{node_id:016x}",
                    "address": node.report.address,
                    "self": node_id == self._id,
                    "state": "stale" if node_id == self._id and self._session.stale else node.state,
                    "clients": node.report.clients,
                    "instances": node.report.instances,
                    "lag": max(node.report.lag, node.silence - HEARTBEAT),
                }
                for node_id, node in sorted(nodes.items(), key=lambda pair: pair[1].report.address)
            ],
        }


class _Metrics(Collector):
    _OF_EACH_NODE: tuple[tuple[str, str, Callable[[Any], float]], ...] = (
        ("up", "1 if the node is serving and in touch with etcd", lambda node: node["state"] == "serving"),
        ("clients", "Clients connected to the node", lambda node: node["clients"]),
        ("instances", "Instances that the node has written to etcd", lambda node: node["instances"]),
        ("lag_seconds", "How far the node is behind etcd", lambda node: node["lag"]),
    )

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def collect(self) -> Iterator[GaugeMetricFamily]:
        view = self._cluster.describe()
        yield GaugeMetricFamily("discovery_cluster_backlog", "Changes not yet in etcd", view["backlog"])
        for name, meaning, value_of in self._OF_EACH_NODE:
            family = GaugeMetricFamily(f"discovery_cluster_node_{name}", meaning, labels=["node", "id"])
            for node in view["nodes"]:
                family.add_metric([node["address"], node["id"]], value_of(node))
            yield family
