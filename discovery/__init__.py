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
from discovery.model import Policy, Registration, ServiceInstance, Snapshot, Split, Status
from discovery.settings import Settings

__all__ = [
    "AuthError",
    "ClosedError",
    "ConfigurationError",
    "Discovery",
    "DiscoveryClient",
    "DiscoveryError",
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
