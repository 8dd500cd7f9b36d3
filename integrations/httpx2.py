"""Call services by name with httpx2: `LoadBalancedClient().get("http://orders/items/7")`.

Given no `Discovery`, each class uses the process's default one. `response.instance` tells who answered.
"""

from ._extras import needs_extra

with needs_extra("httpx2"):
    import httpx2

    from . import _httpx

__all__ = [
    "AsyncLoadBalancedClient",
    "AsyncLoadBalancedTransport",
    "LoadBalancedClient",
    "LoadBalancedTransport",
]


class LoadBalancedTransport(_httpx.SyncTransport, httpx2.BaseTransport):
    """Sends through `transport`, which is where `verify`, `limits`, `http2` and `proxy` then belong."""

    library = httpx2
    default_inner = httpx2.HTTPTransport


class AsyncLoadBalancedTransport(_httpx.AsyncTransport, httpx2.AsyncBaseTransport):
    library = httpx2
    default_inner = httpx2.AsyncHTTPTransport


class LoadBalancedClient(_httpx.Client, httpx2.Client):
    """Takes every option of `httpx2.Client`."""

    transport_class = LoadBalancedTransport


class AsyncLoadBalancedClient(_httpx.Client, httpx2.AsyncClient):
    transport_class = AsyncLoadBalancedTransport
