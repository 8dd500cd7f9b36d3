"""The one cache between a registry and its callers."""

from discovery.cache.client import CachedClient

__all__ = ["CachedClient"]
