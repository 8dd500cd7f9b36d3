"""`consul://`: HashiCorp Consul, in the form that Spring Cloud Consul reads and writes."""

from .backend import ConsulBackend
from .registration import ConsulRegistration, HttpCheck

__all__ = ["ConsulBackend", "ConsulRegistration", "HttpCheck"]
