"""Works with OpenTelemetry's instrumentation where the app has loaded it. Never loads it."""

import contextlib
import sys

_INSTRUMENTATION = "opentelemetry.instrumentation.utils"
_HTTP_CLIENTS = tuple(
    f"opentelemetry.instrumentation.{name}" for name in ("requests", "httpx", "aiohttp_client")
)


def instrumented() -> bool:
    return _INSTRUMENTATION in sys.modules


def untraced() -> contextlib.AbstractContextManager[object]:
    """Calls made inside, such as those to a registry, make no spans."""
    suppress = getattr(sys.modules.get(_INSTRUMENTATION), "suppress_instrumentation", contextlib.nullcontext)
    return suppress()


def name_peer(service_id: str) -> None:
    """Set `peer.service` on the current span, if an HTTP client's instrumentation opened it."""
    span = sys.modules["opentelemetry.trace"].get_current_span()
    scope = getattr(span, "instrumentation_scope", None)
    if scope and scope.name.startswith(_HTTP_CLIENTS) and span.is_recording():
        span.set_attribute("peer.service", service_id)
