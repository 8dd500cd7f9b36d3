"""Reads Consul's catalog."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from discovery.errors import AuthError, RegistryUnavailableError

from .._http import Reply
from .api import Agents, fits_path
from .records import Check, Entry, read_entries
from .settings import Options

Read = Callable[..., Reply]
"""Takes py-consul's client, and for a blocking query `index` and `wait`."""

# Pooled connections stay open, and the agent allows each address only so many.
_CONCURRENT_READS = 3


class Catalog:
    def __init__(self, agents: Agents, options: Options) -> None:
        self._agents, self._options = agents, options
        self._turns = threading.Semaphore(_CONCURRENT_READS)
        self._readable = False

    def entries(self, name: str, deadline: float | None = None) -> dict[str, Entry]:
        if not fits_path(name):
            return {}
        with self._client(deadline) as client:
            reply = self.read_service(name, client)
        return self.entries_in(name, reply)

    def names(self) -> list[str]:
        with self._client() as client:
            reply = self.read_names(client)
        return self.names_in(reply)

    def read_service(self, name: str, client: Any, **blocking: Any) -> Reply:
        options = self._options
        reply: Reply = client.health.service(name, dc=options.datacenter, tag=options.query_tag, **blocking)
        return reply

    def read_names(self, client: Any, **blocking: Any) -> Reply:
        reply: Reply = client.catalog.services(dc=self._options.datacenter, **blocking)
        return reply

    def read_checks(self, client: Any, **blocking: Any) -> Reply:
        reply: Reply = client.health.state("any", dc=self._options.datacenter, **blocking)
        return reply

    def entries_in(self, name: str, reply: Reply) -> dict[str, Entry]:
        records = self._agents.link.decode(reply, list[msgspec.Raw], f"list {name!r}")
        if not records:
            if reply.headers.get("X-Consul-Results-Filtered-By-ACLs") == "true":
                raise AuthError(f"{self._agents.url} hides {name!r}: the token needs service and node read")
            self._check_readable()
        return read_entries(name, records)

    def names_in(self, reply: Reply) -> list[str]:
        services = self._agents.link.decode(reply, dict[str, list[str] | None], "list services")
        if not services:
            self._check_readable()
        wanted = self._options.query_tag
        return [
            name for name, tags in services.items() if name != "consul" and wanted in (None, *(tags or ()))
        ]

    def checks_in(self, reply: Reply) -> list[Check]:
        return self._agents.link.decode(reply, list[Check], "list checks")

    def _check_readable(self) -> None:
        """Consul answers a caller who has no token with empty lists, not with a refusal."""
        if self._readable or self._agents.token():
            return
        with self._client() as client:
            services = self._agents.link.decode(self.read_names(client), dict[str, Any], "list services")
            if not services and client.agent.self().status == 403:
                raise AuthError(f"{self._agents.url} shows nothing without a token: set DISCOVERY_TOKEN")
        self._readable = True

    @contextlib.contextmanager
    def _client(self, deadline: float | None = None) -> Iterator[Any]:
        deadline = deadline or self._agents.deadline()
        if not self._turns.acquire(timeout=max(0, deadline - time.monotonic())):
            raise RegistryUnavailableError(f"{self._agents.url} did not answer in time")
        try:
            yield self._agents.ask(deadline=deadline)
        finally:
            self._turns.release()
