"""`dns://`: SRV, A and AAAA records, read-only."""

from .backend import DnsBackend

__all__ = ["DnsBackend"]
