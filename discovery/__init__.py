"""Service discovery and client-side load balancing, over pluggable registries."""

from discovery.errors import (
    AuthError,
    ClosedError,
    ConfigurationError,
    DiscoveryError,
    NoInstancesError,
    NotRegisteredError,
    RegistryUnavailableError,
    UnsupportedError,
    ValidationError,
)
from discovery.facade import Discovery, get_default, set_default
from discovery.interfaces import DiscoveryClient, ServiceRegistry, Subscription
from discovery.lifecycle import (
    AbstractAutoServiceRegistration,
    AutoServiceRegistration,
    InstanceDeregisteredEvent,
    InstancePreDeregisteredEvent,
    InstancePreRegisteredEvent,
    InstanceRegisteredEvent,
)
from discovery.model import Policy, Registration, ServiceInstance, Snapshot, Split, Status
from discovery.settings import Settings

__all__ = [
    "AbstractAutoServiceRegistration",
    "AuthError",
    "AutoServiceRegistration",
    "ClosedError",
    "ConfigurationError",
    "Discovery",
    "DiscoveryClient",
    "DiscoveryError",
    "InstanceDeregisteredEvent",
    "InstancePreDeregisteredEvent",
    "InstancePreRegisteredEvent",
    "InstanceRegisteredEvent",
    "NoInstancesError",
    "NotRegisteredError",
    "Policy",
    "Registration",
    "RegistryUnavailableError",
    "ServiceInstance",
    "ServiceRegistry",
    "Settings",
    "Snapshot",
    "Split",
    "Status",
    "Subscription",
    "UnsupportedError",
    "ValidationError",
    "get_default",
    "set_default",
]
