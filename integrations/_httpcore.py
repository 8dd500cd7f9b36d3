"""What balancing needs from the pool under an httpx transport, for which httpcore has no public way."""

from collections.abc import Iterable, Iterator
from typing import Any

from ._calling import Tripwire, Wire, arm, current_wire, silence_options


class _SocketOptions:
    """httpcore reads these each time it connects, so a new connection starts with its first request's."""

    def __init__(self, own: Iterable[Any] | None) -> None:
        self._own = list(own or ())

    def __iter__(self) -> Iterator[Any]:
        wire = current_wire.get()
        return iter(self._own + (silence_options(wire.silence_limit) if wire and wire.silence_limit else []))


def wire_up(transport: Any) -> None:
    pool: Any = getattr(transport, "_pool", None)
    if hasattr(pool, "_socket_options") and not pool._uds:
        pool._socket_options = _SocketOptions(pool._socket_options)


def watch(stream: Any, response: Any, wire: Wire) -> None:
    """Give a new connection a tripwire. Only its writes show which request it carries."""
    if hasattr(stream, "tripwire"):
        return
    stream.tripwire = wire.tripwire = tripwire = Tripwire(stream.get_extra_info("socket"), wire.silence_limit)
    if response.http_version != "HTTP/1.1":
        wire.disarm()  # it is shared with requests that must not be broken
        return
    write = stream.write

    def armed_write(buffer: bytes, timeout: float | None = None) -> Any:
        arm(tripwire, current_wire.get())
        return write(buffer, timeout)

    stream.write = armed_write


def expire_closed(transport: Any) -> None:
    """httpcore notices that the peer has closed an idle connection under HTTP/1.1, but not under HTTP/2."""
    pool: Any = getattr(transport, "_pool", None)
    if getattr(pool, "_http2", False):
        for connection in pool.connections:
            opened: Any = getattr(connection, "_connection", None)
            stream = getattr(opened, "_network_stream", None)
            if stream and opened.is_idle() and stream.get_extra_info("is_readable"):
                opened._expire_at = 0.0


def forget_connections(transport: Any) -> None:
    """For a forked child: nothing is sent on them."""
    pool: Any = getattr(transport, "_pool", None)
    if hasattr(pool, "_optional_thread_lock"):
        pool._connections, pool._requests = [], []
        pool._optional_thread_lock = type(pool._optional_thread_lock)()
