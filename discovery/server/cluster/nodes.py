"""Who is in the cluster. Each node keeps a report under its lease, whose number is also its id. No I/O."""

import logging
import math
import zlib
from collections.abc import Callable

import msgspec

from discovery.backend import skip_record

from .replica import Change
from .timing import HEARTBEAT, STALE_AFTER

logger = logging.getLogger("discovery.cluster")


class Report(msgspec.Struct, frozen=True, kw_only=True):
    address: str
    host_name: str
    tls: bool = False
    state: str = "serving"
    """Or "joining" until it has written what it holds, or "left"."""
    clients: int = 0
    instances: int = 0
    lag: float = 0.0

    @property
    def place(self) -> tuple[str, str]:
        """Only one process at a time can be here."""
        return self.host_name, self.address


class Node(msgspec.Struct):
    report: Report
    serving_since: float = math.inf
    silence: float = 0.0
    """Seconds since etcd last heard from it."""

    @property
    def state(self) -> str:
        return "silent" if self.silence > STALE_AFTER and self.report.state != "left" else self.report.state


class Nodes:
    def __init__(self, own_id: int, clock: Callable[[], float]) -> None:
        self.own_id = own_id
        self.members: dict[int, Node] = {}
        self.ended: dict[int, tuple[set[int], Report]] = {}
        """Recent nodes whose lease ended: the revisions at which it did, and their last report."""
        self._clock = clock

    def apply(self, changes: list[Change]) -> None:
        for key, value, _, revision in changes:
            try:
                node_id = int(key, 16)
                report = None if value is None else msgspec.json.decode(value, type=Report)
            except ValueError as error:
                skip_record(f"etcd node {key!r}", error)
                continue
            if report:
                self._update(node_id, report)
            elif node := self.members.pop(node_id, None):
                logger.info("the lease of node %s ended", node.report.address)
                earlier = self.ended[node_id][0] if node_id in self.ended else set()
                self.ended[node_id] = earlier | {revision}, node.report
                if len(self.ended) > 1000:
                    del self.ended[next(iter(self.ended))]

    def _update(self, node_id: int, report: Report) -> None:
        node = self.members.get(node_id)
        if not node or node.report.state != report.state:
            logger.info("node %s: %s", report.address, report.state)
            self.members[node_id] = Node(report, self._clock() if report.state == "serving" else math.inf)
        else:
            node.report = report

    def ended_at(self, node_id: int, revision: int) -> bool:
        return node_id in self.ended and revision in self.ended[node_id][0]

    def is_serving(self, node_id: int) -> bool:
        return node_id in self.members and self.members[node_id].state == "serving"

    @property
    def all_heard(self) -> bool:
        """Otherwise, a client may have moved to a node that cannot say so."""
        return all(node.silence <= HEARTBEAT or node.state == "left" for node in self.members.values())

    def back_since(self, node_id: int) -> float | None:
        """Since when a node, or the process that took its place, serves again.

        Infinity while it is still joining, and None if it is not back.
        """
        node = self.members.get(node_id)
        if not node and node_id in self.ended:
            place = self.ended[node_id][1].place
            node = next((node for node in self.members.values() if node.report.place == place), None)
        return node.serving_since if node and node.state in ("joining", "serving") else None

    def predecessors(self, own: Report) -> list[int]:
        """The processes that had this node's place before it. They are dead, whatever their leases say."""
        return [
            node_id
            for node_id, node in self.members.items()
            if node.report.place == own.place and node_id != self.own_id
        ]

    def is_mine(self, job: str) -> bool:
        """Whether a job falls to this node. Nodes that agree on who is serving give each job to one."""
        serving = sorted(filter(self.is_serving, self.members))
        return bool(serving) and serving[zlib.crc32(job.encode()) % len(serving)] == self.own_id
