"""Every error that the SDK raises. No registry library's own exception reaches a caller."""


class DiscoveryError(Exception):
    """The root of the SDK's errors."""


class ConfigurationError(DiscoveryError, ValueError):
    """A setting is unknown or has a bad value."""


class ValidationError(DiscoveryError, ValueError):
    """A record or request is malformed, or is past a limit. Sending it again will not help."""


class RegistryUnavailableError(DiscoveryError, ConnectionError):
    """The registry could not be reached, or did not answer in time."""


class AuthError(DiscoveryError):
    """The registry refused the credentials, or they do not allow the request."""


class UnsupportedError(DiscoveryError):
    """This registry cannot do what was asked."""


class NotRegisteredError(DiscoveryError, LookupError):
    """The instance is not in the registry, or is not this process's to change."""


class NoInstancesError(DiscoveryError, LookupError):
    """The registry answered, and the service has no instance that may be called."""


class ClosedError(DiscoveryError):
    """The object was used after `close`."""
