import random
import re
import time
from collections.abc import Sequence

import dns.exception
import dns.name
import dns.resolver

from discovery.backend import Cancel, ReadOnlyBackend, Sink
from discovery.errors import ConfigurationError, DiscoveryError
from discovery.model import ServiceInstance
from discovery.scheduler import Scheduler, Task
from discovery.settings import Settings
from discovery.url import RegistryUrl

from .client import NameServers
from .lookup import Lookup, Options

MIN_TTL = 1.0
"""Consul's records have a TTL of 0."""
RESOLV_CONF = "/etc/resolv.conf"


class DnsBackend(ReadOnlyBackend):
    has_namespaces = False
    default_drain = 7.0  # the TTL that Kubernetes' DNS gives by default is 5 s

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        super().__init__(url, settings)
        if url.tls and not (url.ca_file or url.cert_file):  # the files may be meant for another registry
            raise ConfigurationError(f"url {url} asks for TLS, which this backend does not have")
        self._options = url.parse_options(Options)
        self._search: Sequence[dns.name.Name] = ()
        self._ndots = 1
        try:
            self._domains = [dns.name.from_text(domain) for domain in url.path[1:].split(",") if domain]
            addresses = url.addresses(53)
            if not url.hosts:
                system = dns.resolver.Resolver(RESOLV_CONF)
                addresses = [(str(server), system.port) for server in system.nameservers]
                self._search, self._ndots = system.search, 1 if system.ndots is None else system.ndots
        except dns.exception.DNSException as error:
            raise ConfigurationError(f"url {url} cannot be used: {error}") from None
        self._servers = NameServers(addresses)
        self._scheduler = Scheduler("dns", max_threads=16)
        self._found: set[str] = set()

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        return self._look_up(service_id)[0]

    def get_services(self) -> Sequence[str]:
        """DNS has no list of names: these are the ones that this process has found."""
        return list(self._found)

    def watch(self, service_id: str, sink: Sink[ServiceInstance]) -> Cancel:
        def refresh() -> None:
            try:
                instances, ttl = self._look_up(service_id)
            except DiscoveryError as error:
                return sink.fail(error)
            sink.replace(instances)
            # Never early, when a caching resolver would only repeat itself.
            self._scheduler.call_later(max(MIN_TTL, ttl) + random.uniform(0, 0.1), run_unless_cancelled)
            return None

        def run_unless_cancelled() -> None:
            if function := watching.function:
                function()

        watching = Task(refresh)
        refresh()
        return watching.cancel

    def close(self) -> None:
        self._servers.sockets.shut()
        self._scheduler.close()

    def abandon(self) -> None:
        self._servers.sockets.abandon()

    def _look_up(self, service_id: str) -> tuple[list[ServiceInstance], float]:
        host, port = service_id, self._options.port
        if match := re.fullmatch(r"(.+):([0-9]{1,5})", service_id):
            host, port = match[1], int(match[2])
        lookup = Lookup(service_id, self._servers, self._options, time.monotonic() + self.settings.timeout)
        if instances := lookup.instances(self._candidates(host), port):
            self._found.add(service_id)
            return instances, lookup.ttl
        self._found.discard(service_id)
        return [], lookup.negative_ttl

    def _candidates(self, host: str) -> list[dns.name.Name]:
        """The whole names to try, in order. Text that can be no DNS name has none."""
        try:
            name = dns.name.from_text(host, origin=None)
            whole = name.derelativize(dns.name.root)
            if name.is_absolute() or any(whole.is_subdomain(domain) for domain in self._domains):
                return [whole]
            searched = [name + domain for domain in self._domains or self._search]
        except (dns.exception.DNSException, UnicodeError):
            return []
        if self._domains or (searched and len(name) == 1):  # a bare word is no top-level domain
            return searched
        return [whole, *searched] if len(name) > self._ndots else [*searched, whole]
