"""One lookup of one service: the queries that it takes, and how long their answers hold."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import dns.message
import dns.name
import dns.rcode
import msgspec
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType
from msgspec import Meta

from discovery.backend import skip_record
from discovery.errors import ValidationError
from discovery.model import ServiceInstance, Status
from discovery.settings import Port

from .client import NameServers

MAX_NEGATIVE_TTL = 5
"""Zones ask that "no such name" be believed for up to hours, which a service's first instance cannot wait."""
_SMALL_WEIGHT = 0.01

_ADDRESS_KINDS = {"any": (RdataType.A, RdataType.AAAA), "ipv4": (RdataType.A,), "ipv6": (RdataType.AAAA,)}


class Options(msgspec.Struct, frozen=True):
    port: Port | None = None
    port_name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9-]{1,62}\Z")] | None = None
    secure: bool = False
    family: Literal["any", "ipv4", "ipv6"] = "any"


class Lookup:
    def __init__(self, service_id: str, servers: NameServers, options: Options, deadline: float) -> None:
        self.ttl = math.inf
        self.negative_ttl = MAX_NEGATIVE_TTL
        self._service_id, self._servers, self._options, self._deadline = (
            service_id,
            servers,
            options,
            deadline,
        )

    def instances(self, names: Sequence[dns.name.Name], port: int | None) -> list[ServiceInstance]:
        """From the first of the names that has records: addresses if the port is known, else SRV."""
        for name in names:
            found = self._by_address(name, port) if port else self._by_srv(name)
            if found is not None:
                return list({instance.instance_id: instance for instance in found}.values())
        return []

    def _by_address(self, name: dns.name.Name, port: int) -> Iterator[ServiceInstance] | None:
        hosts = self._addresses(name)
        return self._at(hosts, port) if hosts else None

    def _by_srv(self, name: dns.name.Name) -> Iterator[ServiceInstance] | None:
        # The named port first: under the bare name, Kubernetes lists a service's every port.
        owners = [name]
        if not name.labels[0].startswith(b"_") and len(name.to_text()) < 185:
            port_name = self._options.port_name or ("https" if self._options.secure else "http")
            owners.insert(0, dns.name.from_text(f"_{port_name}._tcp", name))
        for owner in owners[:1] if self._options.port_name else owners:
            response = self._servers.ask(owner, RdataType.SRV, self._deadline)
            if records := self._answers(response):
                return self._targets(records, response)
        if response.rcode() == dns.rcode.NOERROR and self._addresses(name):
            skip_record(name.to_text(), "it has addresses and no SRV record: add ?port= to the dns:// URL")
            return iter(())
        return None

    def _targets(self, records: list[Any], response: dns.message.Message) -> Iterator[ServiceInstance]:
        offered = [record for record in records if record.target != dns.name.root]  # "." means none
        live = [(record, hosts) for record in offered if (hosts := self._hosts(record.target, response))]
        first = min((record.priority for record, _ in live), default=0)
        weighted = {record.priority for record, _ in live if record.weight}
        for record, hosts in live:
            # RFC 2782: beside others, a weight of 0 is "a very small chance".
            weight = record.weight or (_SMALL_WEIGHT if record.priority in weighted else 1)
            yield from self._at(
                hosts,
                record.port,
                weight=weight / len(hosts),
                status=Status.UP if record.priority == first else Status.OUT_OF_SERVICE,
                metadata={"priority": str(record.priority)},
            )

    def _hosts(self, target: dns.name.Name, response: dns.message.Message) -> list[str]:
        hosts = []
        for kind in _ADDRESS_KINDS[self._options.family]:
            if glue := response.get_rrset(response.additional, target, RdataClass.IN, kind):
                self.ttl = min(self.ttl, glue.ttl)
                hosts += [record.address for record in glue]
        if hosts:
            return hosts
        # A name under another top-level domain is left to the system: Consul may refuse to resolve it.
        if target.labels[-2:] != response.question[0].name.labels[-2:]:
            return [target.to_text(omit_final_dot=True)]
        return self._addresses(target)

    def _addresses(self, name: dns.name.Name) -> list[str]:
        hosts = []
        for kind in _ADDRESS_KINDS[self._options.family]:
            response = self._servers.ask(name, kind, self._deadline)
            hosts += [record.address for record in self._answers(response)]
            if response.rcode() == dns.rcode.NXDOMAIN:
                break
        return hosts

    def _answers(self, response: dns.message.QueryMessage) -> list[Any]:
        chain = response.resolve_chaining()
        if chain.answer:
            self.ttl = min(self.ttl, chain.minimum_ttl)
        else:
            self.negative_ttl = min(self.negative_ttl, chain.minimum_ttl)
        return list(chain.answer or ())

    def _at(self, hosts: list[str], port: int, **fields: Any) -> Iterator[ServiceInstance]:
        for host in hosts:
            try:
                yield ServiceInstance(
                    service_id=self._service_id, host=host, port=port, secure=self._options.secure, **fields
                )
            except ValidationError as error:
                skip_record(f"{self._service_id} in DNS", error)
