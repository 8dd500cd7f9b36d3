"""This process's entries. An entry lives on one agent, which must get its heartbeats and its removal."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from discovery.errors import RegistryUnavailableError, ValidationError
from discovery.model import Registration
from discovery.reconciler import RENEW_SECONDS

from .._http import Address
from . import drains, records
from .api import Agents, is_unknown
from .records import Service
from .settings import Options

logger = logging.getLogger("discovery.consul")

TTL_PER_ENTRY = 0.08
"""Each heartbeat is a request, so a process with over a hundred entries gets a longer TTL and beats less."""

Key = tuple[str, str]


class _Place(NamedTuple):
    agent: Address
    consul_id: str
    token: str | None
    """The agent goes on using the token that an entry was written with."""
    drained: bool | None
    """What KV said then; None if the token may not read it."""
    contested: bool
    """Another service may have taken the same id at the same moment."""
    pause: float
    """Seconds between heartbeats; 0 for one at each renewal."""


class Registrar:
    def __init__(self, agents: Agents, options: Options) -> None:
        self._agents, self._options = agents, options
        self._places: dict[Key, _Place] = {}
        self._due: dict[Key, float] = {}
        self._queued: set[Key] = set()
        self._warned = False

    def check(self, registration: Registration) -> None:
        records.definition(registration, records.service_ids(registration)[-1], self._options)

    def register_all(self, registrations: Sequence[Registration]) -> None:
        """A long batch keeps alive what it has written."""
        count = len(self._places) + sum(each.key not in self._places for each in registrations)
        options = msgspec.structs.replace(self._options, ttl=max(self._options.ttl, count * TTL_PER_ENTRY))
        beat_at = time.monotonic() + RENEW_SECONDS
        keys = {each.key for each in registrations}
        self._queued |= keys
        try:
            for registration in registrations:
                self._register(registration, options)
                self._queued.discard(registration.key)
                if time.monotonic() > beat_at:
                    for key, place in list(self._places.items()):
                        self._beat_if_due(key, place)
                    beat_at = time.monotonic() + RENEW_SECONDS
        finally:
            self._queued -= keys

    def _register(self, registration: Registration, options: Options) -> None:
        place = self._places.get(registration.key)
        try:
            self._write(registration, options, place.agent if place else None)
        except RegistryUnavailableError:
            self._release(registration)
            raise

    def deregister_all(self, registrations: Sequence[Registration]) -> None:
        """With several agents, any will do for the next attempt: a removal that waited for a lost one would
        hold up every other write, and its entry is reaped."""
        away: dict[Address, RegistryUnavailableError] = {}
        failure = None
        for registration in registrations:
            place = self._places.get(registration.key)
            addresses = [place.agent] if place else self._agents.link.addresses
            for address in addresses:
                try:
                    if address not in away:
                        self._remove(registration, address, self._agents.deadline(len(addresses)))
                except RegistryUnavailableError as error:
                    away[address] = error
            if away.keys() >= set(addresses):
                failure = away[addresses[0]]
                self._release(registration)
            else:
                self._places.pop(registration.key, None)
            self._due.pop(registration.key, None)
        if failure:
            raise failure

    def _remove(self, registration: Registration, address: Address, deadline: float) -> None:
        _, consul_id, exists = self._find(registration, address, deadline)
        if exists:
            reply = self._agents.ask(address, deadline).agent.service.deregister(consul_id)
            if not is_unknown(reply):
                self._agents.require(reply, f"deregister {registration.instance_id!r}")

    def renew(self, registrations: Sequence[Registration]) -> Iterator[Registration]:
        alive: defaultdict[str, list[tuple[Registration, _Place]]] = defaultdict(list)
        silent: set[Address] = set()
        token = self._agents.token()
        # An entry that waits its turn in a batch is not gone, and would be written twice.
        for number, registration in enumerate(each for each in registrations if each.key not in self._queued):
            place = self._places.get(key := registration.key)
            if number == 0:  # one entry always beats, to learn whether the agent has lost them all
                self._due.pop(key, None)
            try:
                if place and place.agent in silent:
                    self._release(registration)
                elif (
                    place
                    and place.token == token
                    and self._beat_if_due(key, place)
                    and self._kept(registration, place)
                ):
                    alive[registration.service_id].append((registration, place))
                    continue
            except RegistryUnavailableError:
                if not (place and self._release(registration)):
                    raise
                silent.add(place.agent)
            yield registration
        yield from self._drained_or_resumed(alive)

    def _release(self, registration: Registration) -> bool:
        """Let the entry move to another agent, if there is one. The copy that stays behind is reaped."""
        if several := len(self._agents.link.addresses) > 1:
            self._places.pop(registration.key, None)
        return several

    def _write(self, registration: Registration, options: Options, address: Address | None) -> None:
        token, deadline = self._agents.token(), self._agents.deadline()
        address, consul_id, exists = self._find(registration, address, deadline)
        # Checks before the key, the reverse of an operator's order: a drain in progress is never undone.
        old_checks = drains.checks_on(self._agents, address, consul_id, deadline) if exists else {}
        drained = self._is_drained(registration, address, deadline)
        definition = records.definition(registration, consul_id, options)
        maintenance = records.maintenance_check(consul_id, drains.KEPT)
        if drained:
            definition["extra_checks"].append(maintenance)
        # Noted first, as a write that times out may still land. With no token, the next renewal writes again.
        pause = options.ttl / 4 if options.ttl > self._options.ttl else 0
        place = _Place(
            address,
            consul_id,
            token,
            drained,
            contested=not exists and not consul_id.startswith(registration.service_id),
            pause=pause,
        )
        self._places[registration.key] = place._replace(token="")
        agent = self._agents.ask(address, deadline).agent
        self._agents.require(agent.service.register(**definition), f"register {registration.instance_id!r}")
        if exists:
            self._beat(place, deadline)  # a check that was there keeps its status
        wanted = {check["CheckID"] for check in definition["extra_checks"]}
        for check in old_checks.values():
            own = check.id.startswith(f"{records.heartbeat_id(consul_id)}:")
            resumed = check.id == maintenance["CheckID"] and check.notes == drains.KEPT and drained is False
            if (resumed or (own and check.id not in wanted)) and not is_unknown(
                reply := agent.check.deregister(check.id)
            ):
                self._agents.require(reply, f"remove the check {check.id!r}")
        self._places[registration.key] = place
        self._due[registration.key] = time.monotonic() + pause

    def _find(
        self, registration: Registration, address: Address | None, deadline: float | None
    ) -> tuple[Address, str, bool]:
        """The agent, the Consul id that the entry has or can take there, and whether it has it."""
        place, candidates = self._places.get(registration.key), records.service_ids(registration)
        free = []
        for consul_id in sorted(candidates, key=lambda each: not place or each != place.consul_id):
            reply = self._agents.ask(address, deadline).agent.service_definition(consul_id)
            address = reply.address
            if is_unknown(reply):
                free.append(consul_id)
            elif reply.status == 403 and consul_id != candidates[-1]:
                continue  # another service's, which this token may not see
            elif self._agents.link.decode(reply, Service, "read the entry").name == registration.service_id:
                return address, consul_id, True
        if not (address and free):
            raise ValidationError(f"instance_id {registration.instance_id!r} is taken by another service")
        return address, free[0], False

    def _beat_if_due(self, key: Key, place: _Place) -> bool:
        if (now := time.monotonic()) < self._due.get(key, 0):
            return True
        alive = False
        try:
            alive = self._beat(place)
        finally:
            if alive:
                self._due[key] = now + place.pause
            else:  # whatever befell this entry may have befallen them all
                self._due.clear()
        return alive

    def _beat(self, place: _Place, deadline: float | None = None) -> bool:
        check = self._agents.ask(place.agent, deadline).agent.check
        reply = check.ttl_pass(records.heartbeat_id(place.consul_id))
        return not is_unknown(reply) and bool(self._agents.require(reply, "take a heartbeat"))

    def _kept(self, registration: Registration, place: _Place) -> bool:
        if not place.contested:
            return True
        if self._places.get(registration.key) is place:
            self._places[registration.key] = place._replace(contested=False)
        return self._find(registration, place.agent, None)[2]

    def _is_drained(self, registration: Registration, address: Address, deadline: float) -> bool | None:
        reply = self._agents.ask(address, deadline).kv.get(drains.key(*registration.key))
        if reply.status != 403:
            return reply.status != 404 and bool(self._agents.require(reply, "look for a drain"))
        if not self._warned:
            self._warned = True
            logger.warning(
                "a drain will not outlive a restart of this app: its token may not read %s in KV",
                drains.PREFIX,
            )
        return None

    def _drained_or_resumed(
        self, by_service: dict[str, list[tuple[Registration, _Place]]]
    ) -> Iterator[Registration]:
        """How an operator who cannot reach this agent is heard: writing the entry again applies the key."""
        for name, held in by_service.items():
            if not (
                held := [(registration, place) for registration, place in held if place.drained is not None]
            ):
                continue
            try:
                kv = self._agents.ask(held[0][1].agent).kv
                reply = kv.get(drains.folder(name), keys=True, consistency="stale")
            except RegistryUnavailableError:
                return  # the agent has no server, and the heartbeats matter more
            if reply.status in (200, 404):
                keys = set(
                    self._agents.link.decode(reply, list[str], "list drains") if reply.status == 200 else ()
                )
                for registration, place in held:
                    if (drains.key(*registration.key) in keys) != place.drained:
                        yield registration
