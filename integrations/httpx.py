"""Call services by name with httpx: `LoadBalancedClient().get("http://orders/items/7")`.

Given no `Discovery`, each class uses the process's default one. `response.instance` tells who answered.
"""

from ._extras import needs_extra

with needs_extra("httpx"):
    import httpx

    from . import _httpx

__all__ = [
    "AsyncLoadBalancedClient",
    "AsyncLoadBalancedTransport",
    "LoadBalancedClient",
    "LoadBalancedTransport",
]


class LoadBalancedTransport(_httpx.SyncTransport, httpx.BaseTransport):
    """Sends through `transport`, which is where `verify`, `limits`, `http2` and `proxy` then belong."""

    library = httpx
    default_inner = httpx.HTTPTransport


class AsyncLoadBalancedTransport(_httpx.AsyncTransport, httpx.AsyncBaseTransport):
    library = httpx
    default_inner = httpx.AsyncHTTPTransport


class LoadBalancedClient(_httpx.Client, httpx.Client):
    """Takes every option of `httpx.Client`."""

    transport_class = LoadBalancedTransport


class AsyncLoadBalancedClient(_httpx.Client, httpx.AsyncClient):
    transport_class = AsyncLoadBalancedTransport
