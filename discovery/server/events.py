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


class Held(msgspec.Struct, gc=False):
    """The holder wrote these entries, perhaps as they were. `entry.record_of(holder)` is what it wrote."""

    holder: "Holder"
    entries: Sequence["Entry"]


class Releasing(msgspec.Struct, gc=False):
    """The holder is about to lose these entries. A listener may `publish` them under another holder."""

    holder: "Holder"
    entries: Sequence["Entry"]
    explicit: bool
    """It deregistered them. Otherwise its connection closed, or its lease ran out."""


class Dismissed(msgspec.Struct):
    """Every door sends its clients to another server."""


class StaleChanged(msgspec.Struct):
    stale: bool


class Touched(msgspec.Struct):
    """Something that only operators see is different: consumers, history, nodes."""


class Bus:
    """Listeners run at once, in order. Only one of `Releasing` may change the registry."""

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
