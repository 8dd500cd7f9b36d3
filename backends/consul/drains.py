"""An operator's drain: maintenance mode on the entry's agent, and a key in KV, which outlives the entry."""

import logging
import time
from urllib.parse import quote

import msgspec

from discovery.errors import NotRegisteredError, RegistryUnavailableError, UnsupportedError
from discovery.model import join_address

from .._http import Address
from .api import Agents
from .catalog import Catalog
from .records import Check, Entry, Service

logger = logging.getLogger("discovery.consul")

PREFIX = "discovery/v1/drains/"
KEPT = "Drained by an operator, until `discovery resume`"
"""The reason of a maintenance mode that follows its key. One with any other reason is left alone."""
_NOT_KEPT = "Drained by an operator, until `discovery resume` or a restart"


def folder(name: str) -> str:
    return f"{PREFIX}{quote(name, safe='')}/"


def key(name: str, instance_id: str) -> str:
    return folder(name) + "id=" + quote(instance_id, safe="")


def checks_on(agents: Agents, address: Address, consul_id: str, deadline: float) -> dict[str, Check]:
    only = f"ServiceID == {msgspec.json.encode(consul_id).decode()}"
    reply = agents.ask(address, deadline).agent.checks(filter_expr=only)
    return agents.link.decode(reply, dict[str, Check], "list the agent's checks")


class _Config(msgspec.Struct, rename="pascal"):
    node_name: str


class _Self(msgspec.Struct, rename="pascal"):
    config: _Config


class Drains:
    def __init__(self, agents: Agents, catalog: Catalog, datacenter: str | None) -> None:
        self._agents, self._catalog, self._datacenter = agents, catalog, datacenter

    def set(self, name: str, instance_id: str, drained: bool) -> None:
        deadline = self._agents.deadline()
        entry = self._catalog.entries(name, deadline).get(instance_id)
        if not entry and (
            drained or self._agents.ask().kv.get(key(name, instance_id), dc=self._datacenter).status == 404
        ):
            raise NotRegisteredError(f"{name!r} has no instance {instance_id!r}")
        # The key first: an owner that sees the maintenance mode and no key takes the drain to be over.
        kept = self._store(key(name, entry.instance.instance_id if entry else instance_id), entry, drained)
        if not entry:
            return
        if owner := self._agent_of(entry, deadline):
            reason = (KEPT if kept else _NOT_KEPT) if drained else None
            service = self._agents.ask(owner, deadline).agent.service
            reply = service.maintenance(entry.service.id, str(drained).lower(), reason)
            self._agents.require(reply, f"change the maintenance mode of {instance_id!r}")
        elif kept and (drained or entry.maintenance in (KEPT, None)):
            self._await_owner(name, instance_id, drained)
        elif drained or entry.maintenance is not None:
            agent = join_address(entry.node.address, self._agents.link.addresses[0][1])
            raise UnsupportedError(
                f"{instance_id!r} was not changed: only the agent on {entry.node.name!r} can do that, and "
                f"{self._agents.url} does not reach it. Name it in the URL, as in consul://{agent}"
            )
        if drained and not kept:
            why = f"the token may not write to {PREFIX} in KV" if entry.ours else "another tool registered it"
            logger.warning("the drain of %r ends when that instance deregisters: %s", instance_id, why)

    def _store(self, path: str, entry: Entry | None, drained: bool) -> bool:
        """Whether the instance's owner will find the drain, or its end, in KV."""
        if entry and not entry.ours:
            return False
        kv, datacenter = self._agents.ask().kv, self._datacenter
        reply = kv.put(path, "drained", dc=datacenter) if drained else kv.delete(path, dc=datacenter)
        if reply.status == 403 and entry and (drained or entry.maintenance != KEPT):
            return False
        self._agents.require(reply, f"change {path} in KV")
        return True

    def _agent_of(self, entry: Entry, deadline: float) -> Address | None:
        addresses = self._agents.link.addresses
        for tried, address in enumerate(addresses):
            now = time.monotonic()
            try:
                if self._holds(address, entry, now + (deadline - now) / (len(addresses) - tried)):
                    return address
            except RegistryUnavailableError:
                continue
        return None

    def _holds(self, address: Address, entry: Entry, deadline: float) -> bool:
        # The id is not enough: other agents may use the same one.
        agent, link = self._agents.ask(address, deadline).agent, self._agents.link
        reply = agent.service_definition(entry.service.id)
        if reply.status == 404:
            return False
        local = link.decode(reply, Service, "read the entry")
        if (local.name, local.address) != (entry.service.name, entry.service.address):
            return False
        for check in checks_on(self._agents, address, entry.service.id, deadline).values():
            return check.node == entry.node.name
        return link.decode(agent.self(), _Self, "name its node").config.node_name == entry.node.name

    def _await_owner(self, name: str, instance_id: str, drained: bool) -> None:
        """The app reads its key with each heartbeat, and tells its own agent."""
        deadline = self._agents.deadline() + 2
        while entry := self._catalog.entries(name).get(instance_id):
            if (entry.maintenance is not None) == drained:
                return
            if time.monotonic() > deadline:
                raise RegistryUnavailableError(
                    f"the change is stored, but {instance_id!r} has not passed it to its agent on "
                    f"{entry.node.name!r}: the app is down, or its token may not read {PREFIX} in KV"
                )
            time.sleep(0.1)
