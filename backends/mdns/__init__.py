"""`mdns://`: DNS-SD over multicast, for a local network with no server."""

from .backend import MdnsBackend

__all__ = ["MdnsBackend"]
