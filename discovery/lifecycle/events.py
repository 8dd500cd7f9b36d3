"""What a listener hears, in this order, once each between a start and a stop."""

from collections.abc import Callable

from discovery.model import Registration


class LifecycleEvent:
    def __init__(self, registration: Registration) -> None:
        self.registration = registration

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.registration!r})"


class InstancePreRegisteredEvent(LifecycleEvent):
    """The port listens. A listener may still set `registration` to another."""


class InstanceRegisteredEvent(LifecycleEvent):
    """The registry has acknowledged the entry."""


class InstancePreDeregisteredEvent(LifecycleEvent):
    """The process is about to stop, and is still listed."""


class InstanceDeregisteredEvent(LifecycleEvent):
    """The process no longer holds the entry. It serves on until the drain is over."""


EventListener = Callable[[LifecycleEvent], object]
