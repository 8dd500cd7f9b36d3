"""What the registry announces, and the bus that carries it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

if TYPE_CHECKING:
    from discovery.server.state import Entry, Holder, Service

logger = logging.getLogger("discovery.server")

E = TypeVar("E")


class InstancesChanged(msgspec.Struct, gc=False):
    """Callers see these instances differently. An id that `service.entries` lacks has left."""

    service: "Service"
    ids: Sequence[str]


class PolicyChanged(msgspec.Struct, gc=False):
    service: "Service"


class ListingChanged(msgspec.Struct, gc=False):
    """The service has gained its first instance, or lost its last."""

    service: "Service"


class HoldsChanged(msgspec.Struct, gc=False):
    """The holder wrote or gave up these entries. `entry.record_of(holder)` is None for the latter."""

    holder: "Holder"
    entries: Sequence["Entry"]


class StaleChanged(msgspec.Struct):
    stale: bool


class Touched(msgspec.Struct):
    """Something that only operators see is different: consumers, history, nodes."""


class Bus:
    """Listeners run at once, in order. They take note and return; they do not change the registry."""

    def __init__(self) -> None:
        self._listeners: defaultdict[type, list[Callable[[Any], None]]] = defaultdict(list)

    def on(self, kind: type[E], listener: Callable[[E], None]) -> None:
        self._listeners[kind].append(listener)

    def emit(self, event: object) -> None:
        for listener in self._listeners[type(event)]:
            try:
                listener(event)
            except Exception:
                logger.exception("a listener of %s failed", type(event).__name__)
