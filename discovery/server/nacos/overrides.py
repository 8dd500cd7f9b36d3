"""Nacos' "update instance", as governance that lapses the way Nacos' does.

Deploy scripts disable an instance before they stop it, and never enable its successor on the same address.
"""

import contextlib
from typing import TYPE_CHECKING, Any

from discovery.errors import NotRegisteredError
from discovery.model import ServiceInstance, Status, check_metadata, check_weight
from discovery.nacos.records import CLUSTER, RESERVED_KEYS
from discovery.server.access import SERVER, Caller
from discovery.server.database import RowKey
from discovery.server.rules import NO_OVERRIDE, Override

if TYPE_CHECKING:
    from discovery.server.app import Server

TICK_SECONDS = 5.0
LAPSE_TICKS = 12


class Overrides:
    def __init__(self, server: "Server") -> None:
        self._registry, self._governance = server.registry, server.governance
        self._absent: dict[RowKey, int] = {}
        server.every(TICK_SECONDS, self._tick)

    async def update(
        self,
        caller: Caller,
        key: tuple[str, str, str],
        enabled: bool | None,
        weight: float | None,
        metadata: dict[str, str],
    ) -> None:
        """Clients send the whole instance, so only what differs from the present one becomes an override."""
        caller.require("admin", key[0], key[1])
        service = self._registry.service(key[0], key[1])
        if not (entry := service.entries.get(key[2])):
            raise NotRegisteredError(f"{key[1]!r} has no instance at that address")
        shown, drained = entry.instance, service.overrides.get(key[2], NO_OVERRIDE).drained
        changes: dict[str, Any] = {}
        if weight not in (None, shown.weight):
            changes["weight"] = check_weight(weight)
        if enabled and drained:
            changes["drained"] = False
        elif enabled is False and not (drained and shown.status is Status.OUT_OF_SERVICE):
            changes["drained"] = True
        different = {
            name: value
            for name, value in metadata.items()
            if shown.metadata.get(name) != value and name not in (CLUSTER, *RESERVED_KEYS)
        }
        keys = [f"metadata.{name}" for name in different]

        def fields(instance: ServiceInstance | None, old: Override) -> dict[str, Any]:
            new = changes | {"metadata": check_metadata(old.metadata | different)}
            if "drained" in changes:
                new["drained_version"] = (
                    instance.metadata.get("version") if instance and not enabled else None
                )
            lapsing = {*old.lapsing, *changes, *keys} - ({"drained"} if enabled else set())
            return new | {"lapsing": tuple(sorted(lapsing))}

        if changes or different:
            detail = ", ".join([*(f"{name}={value}".lower() for name, value in changes.items()), *keys])
            await self._governance.override(caller, key, "update", fields, detail, needs_instance=True)

    async def _tick(self) -> None:
        registry = self._registry
        self._absent = {
            key: self._absent.get(key, 0) + 1
            for key, override in self._governance.overrides.rows.items()
            if override.lapsing
            and key[2] not in registry.service(key[0], key[1]).entries
            and not registry.stale
        }
        for (namespace, name, instance_id), ticks in self._absent.items():
            if ticks > LAPSE_TICKS:
                with contextlib.suppress(NotRegisteredError):  # an operator, or another node, was first
                    await self._governance.override(SERVER, (namespace, name, instance_id), "lapse", _lapsed)


def _lapsed(_: ServiceInstance | None, old: Override) -> dict[str, Any]:
    kept = {name: value for name, value in old.metadata.items() if f"metadata.{name}" not in old.lapsing}
    fields: dict[str, Any] = {"metadata": kept}
    if "weight" in old.lapsing:
        fields["weight"] = None
    if "drained" in old.lapsing:
        fields |= {"drained": False, "drained_version": None}
    return fields
