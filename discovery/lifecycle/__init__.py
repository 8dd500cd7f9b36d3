"""Lists an app while it can serve, and takes it out before it stops."""

from discovery.lifecycle.auto import AbstractAutoServiceRegistration, AutoServiceRegistration
from discovery.lifecycle.events import (
    InstanceDeregisteredEvent,
    InstancePreDeregisteredEvent,
    InstancePreRegisteredEvent,
    InstanceRegisteredEvent,
    LifecycleEvent,
)
from discovery.lifecycle.run import State

__all__ = [
    "AbstractAutoServiceRegistration",
    "AutoServiceRegistration",
    "InstanceDeregisteredEvent",
    "InstancePreDeregisteredEvent",
    "InstancePreRegisteredEvent",
    "InstanceRegisteredEvent",
    "LifecycleEvent",
    "State",
]
