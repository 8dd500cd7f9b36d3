"""An operator's actions. Each is checked, stored with its history, and reaches the registry by the feed."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from discovery.errors import DiscoveryError, NotRegisteredError, ValidationError
from discovery.model import EVERY_SERVICE, ServiceInstance, Split, Status, check_metadata, check_weight
from discovery.server.access import SERVER, Caller, check_service
from discovery.server.database import Database, RowKey, Table, Transaction
from discovery.server.events import InstancesChanged
from discovery.server.history import History
from discovery.server.rules import NO_OVERRIDE, NO_RULES, Override, ServiceRules
from discovery.server.state import Registry, decode_instance

Row = TypeVar("Row", Override, ServiceRules)


class Governance:
    def __init__(
        self,
        database: Database,
        registry: Registry,
        history: History,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._spawn = spawn
        self.await_instance: Callable[[tuple[str, str, str]], Awaitable[None]] | None = None
        """In a cluster: gives an instance that was just registered at another node a moment to arrive."""
        registry.bus.on(InstancesChanged, self._on_instances)
        self._database, self._registry, self._history = database, registry, history
        self.overrides = database.table(
            "override", Override, 3, lambda key, row: registry.set_override(key[0], key[1], key[2], row)
        )
        self._rules = database.table(
            "service", ServiceRules, 2, lambda key, row: registry.set_rules(key[0], key[1], row)
        )

    # One instance

    async def drain(
        self, caller: Caller, namespace: str, service: str, instance_id: str, drained: bool
    ) -> None:
        def fields(instance: ServiceInstance | None, _: Override) -> dict[str, Any]:
            version = instance.metadata.get("version") if instance and drained else None
            return {"drained": drained, "drained_version": version}

        key = namespace, service, instance_id
        await self.override(caller, key, "drain" if drained else "resume", fields, needs_instance=drained)

    async def approve(self, caller: Caller, namespace: str, service: str, instance_id: str) -> None:
        def fields(instance: ServiceInstance | None, old: Override) -> dict[str, Any]:
            # Approving an absent instance lifts its rejection; it is reviewed when it returns.
            return {
                "decision": "approved",
                "approved_address": instance.address if instance else old.approved_address,
            }

        await self.override(caller, (namespace, service, instance_id), "approve", fields)

    async def reject(self, caller: Caller, namespace: str, service: str, instance_id: str) -> None:
        fields = {"decision": "rejected", "approved_address": None}
        await self.override(caller, (namespace, service, instance_id), "reject", lambda *_: fields)

    async def set_weight(
        self, caller: Caller, namespace: str, service: str, instance_id: str, weight: float | None
    ) -> None:
        """None returns to the instance's own."""
        fields = {"weight": None if weight is None else check_weight(weight)}
        detail = "its own" if weight is None else f"{weight:g}"
        await self.override(caller, (namespace, service, instance_id), "weight", lambda *_: fields, detail)

    async def set_metadata(
        self, caller: Caller, namespace: str, service: str, instance_id: str, metadata: Mapping[str, object]
    ) -> None:
        """These entries are laid over the instance's own, in place of those set before."""
        fields = {"metadata": check_metadata(metadata)}
        detail = ", ".join(fields["metadata"]) or "its own"
        await self.override(caller, (namespace, service, instance_id), "metadata", lambda *_: fields, detail)

    async def reset(self, caller: Caller, namespace: str, service: str, instance_id: str) -> None:
        """Forget every decision about the instance."""
        fields = {name: getattr(NO_OVERRIDE, name) for name in Override.__struct_fields__}
        await self.override(caller, (namespace, service, instance_id), "reset", lambda *_: fields)

    async def override(
        self,
        caller: Caller,
        key: tuple[str, str, str],
        action: str,
        fields: Callable[[ServiceInstance | None, Override], Mapping[str, Any]],
        detail: str = "",
        *,
        needs_instance: bool = False,
    ) -> None:
        """`fields` takes the instance's own record, if it is listed, and its override so far."""
        namespace, service, instance_id = key
        caller.require("admin", namespace, service)
        if self.await_instance:
            await self.await_instance(key)

        def change(transaction: Transaction) -> None:
            entry = self._registry.service(namespace, service).entries.get(instance_id)
            old = transaction.get(self.overrides, key)
            if not entry and (needs_instance or not old):
                raise NotRegisteredError(f"{service!r:.300} has no instance {instance_id!r:.300}")
            old = old or NO_OVERRIDE
            instance = decode_instance(entry.record) if entry else None
            new = old.amend(**fields(instance, old))
            transaction.put(self.overrides, key, None if new == NO_OVERRIDE else new)
            self._history.note(transaction, caller, action, *key, detail)

        await self._database.transact(change)

    def _on_instances(self, event: InstancesChanged) -> None:
        for instance_id in event.service.overrides.keys() & event.ids if event.service.overrides else ():
            if self._is_superseded(key := (*event.service.key, instance_id)):
                self._spawn(self._end_drain(key))

    def _is_superseded(self, key: tuple[str, str, str]) -> bool:
        service = self._registry.service(key[0], key[1])
        entry, override = service.entries.get(key[2]), service.overrides.get(key[2], NO_OVERRIDE)
        served = entry and entry.status is Status.UP
        return bool(
            entry and served and override.drained and not override.drains(decode_instance(entry.record))
        )

    async def _end_drain(self, key: tuple[str, str, str]) -> None:
        """Another version is being served, so nobody will resume it, and a rollback would come up drained."""

        def change(transaction: Transaction) -> None:
            if (old := transaction.get(self.overrides, key)) and self._is_superseded(key):
                new = old.amend(drained=False, drained_version=None)
                transaction.put(self.overrides, key, None if new == NO_OVERRIDE else new)
                self._history.note(transaction, SERVER, "resume", *key, "another version took its place")

        with contextlib.suppress(DiscoveryError):  # the store is away, and the drain is only masked
            await self._database.transact(change)

    # A whole service, which need not have instances yet

    async def approve_service(self, caller: Caller, namespace: str, service: str, approved: bool) -> None:
        action = "approve-service" if approved else "review-service"
        await self._rule(caller, namespace, service, action, lambda old: replace(old, approved=approved))

    async def set_strategy(self, caller: Caller, namespace: str, service: str, strategy: str | None) -> None:
        def update(old: ServiceRules) -> ServiceRules:
            return replace(old, policy=replace(old.policy, strategy=strategy))

        await self._rule(caller, namespace, service, "strategy", update, strategy or "the callers' own")

    async def set_split(self, caller: Caller, namespace: str, service: str, split: Split) -> None:
        """Add or change one canary rule. At 0 it stays, and keeps every call from those instances."""

        def update(old: ServiceRules) -> ServiceRules:
            splits = {(each.key, each.value): each for each in (*old.policy.splits, split)}.values()
            return replace(old, policy=replace(old.policy, splits=tuple(splits)))

        detail = f"{split.key}={split.value} {split.percent:g}%"
        await self._rule(caller, namespace, service, "split", update, detail)

    async def remove_splits(
        self, caller: Caller, namespace: str, service: str, key: str | None, value: str | None
    ) -> None:
        """Those that match; None matches any."""

        def update(old: ServiceRules) -> ServiceRules:
            kept = [s for s in old.policy.splits if key not in (None, s.key) or value not in (None, s.value)]
            return replace(old, policy=replace(old.policy, splits=tuple(kept)))

        await self._rule(caller, namespace, service, "remove-split", update, f"{key or '*'}={value or '*'}")

    async def _rule(
        self,
        caller: Caller,
        namespace: str,
        service: str,
        action: str,
        update: Callable[[ServiceRules], ServiceRules],
        detail: str = "",
    ) -> None:
        caller.require("admin", namespace, check_service(service))
        if service == EVERY_SERVICE:
            raise ValidationError(f"a rule is for one service: {EVERY_SERVICE!r} is not a pattern here")

        def change(transaction: Transaction) -> None:
            old = transaction.get(self._rules, (namespace, service)) or NO_RULES
            draft = update(old)
            new = ServiceRules(policy=draft.policy, approved=draft.approved)
            transaction.put(self._rules, (namespace, service), None if new == NO_RULES else new)
            self._history.note(transaction, caller, action, namespace, service, detail=detail)

        await self._database.transact(change)

    # Expiry

    async def expire(self, after: float) -> None:
        """Note what is absent, and forget what has been absent for `after` seconds. A rejection stays."""
        for key, override in list(self.overrides.rows.items()):
            if override.decision != "rejected":
                await self._age(self.overrides, key, after)
        for key in list(self._rules.rows):
            await self._age(self._rules, key, after)

    async def _age(self, table: Table[Row], key: RowKey, after: float) -> None:
        def change(transaction: Transaction) -> None:
            row = transaction.get(table, key)
            if not row or self._registry.stale or getattr(row, "decision", None) == "rejected":
                return
            entries = self._registry.service(key[0], key[1]).entries
            if key[2] in entries if key[2:] else entries:
                if row.away_since is not None:
                    transaction.put(table, key, replace(row, away_since=None))
            elif row.away_since is None:
                transaction.put(table, key, replace(row, away_since=time.time()))
            elif time.time() - row.away_since >= after:
                transaction.put(table, key, None)
                self._history.note(transaction, SERVER, "expire", *key)

        await self._database.transact(change)
