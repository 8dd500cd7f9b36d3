"""The I/O that informs balancing: active health checks, and finding an instance that accepts connections."""

import functools
import http.client
import queue
import socket
import ssl
from collections.abc import Callable

from discovery.balancing.call import Call
from discovery.balancing.member import Member
from discovery.balancing.service import Service
from discovery.model import ServiceInstance
from discovery.scheduler import Scheduler, jitter


def keep_probing(service: Service, scheduler: Scheduler, wanted: Callable[[], bool]) -> None:
    """Check each member every `probe_interval`, while `wanted`."""
    settings = service.settings
    waiting: set[Member] = set()

    def check(member: Member) -> None:
        try:
            fault = _fault(
                member.instance, settings.probe or "tcp", settings.probe_timeout, settings.tls_name
            )
            service.set_sick(member, fault and f"its health check failed: {fault}")
        finally:
            waiting.discard(member)

    def check_all() -> None:
        if wanted():
            scheduler.call_later(jitter(settings.probe_interval), check_all)
            for member in service.members():
                if member not in waiting:
                    waiting.add(member)
                    scheduler.call_soon(functools.partial(check, member))

    scheduler.call_soon(check_all)


def scout(call: Call, scheduler: Scheduler) -> None:
    """Turn the call to the first of its candidates that accepts a connection, if any does."""
    timeout = max(call.scouting_timeout(), 0.001)
    results: queue.Queue[Member | None] = queue.Queue()

    def knock(member: Member) -> None:
        results.put(None if _fault(member.instance, "tcp", timeout, None) else member)

    deadline = call.service.clock() + timeout
    tasks = [scheduler.call_soon(functools.partial(knock, member)) for member in call.candidates]
    try:
        for _ in tasks:
            if member := results.get(timeout=max(0, deadline - call.service.clock())):
                call.member = member
                break
    except queue.Empty:
        pass
    for task in tasks:
        task.cancel()


def _fault(instance: ServiceInstance, probe: str, timeout: float, tls_name: str | None) -> str | None:
    connection = http.client.HTTPConnection(instance.host, instance.port)
    try:
        connection.sock = socket.create_connection((instance.host, instance.port), timeout)
        if probe == "tcp":
            return None
        if instance.secure:
            connection.sock = _tls().wrap_socket(connection.sock, server_hostname=tls_name or instance.host)
        connection.request("GET", probe, headers={"Connection": "close"})
        with connection.getresponse() as response:
            return None if response.status < 400 else f"status {response.status}"
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        return type(error).__name__
    finally:
        connection.close()


@functools.cache
def _tls() -> ssl.SSLContext:
    """Unverified, like Kubernetes' probes: nothing secret is sent, and each call does its own verifying."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
