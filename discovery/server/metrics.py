"""What `/metrics` shows. Figures are read when Prometheus asks, so that serving pays nothing for them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from discovery.model import Status

if TYPE_CHECKING:
    from discovery.server.app import Server


class Metrics(Collector):
    def __init__(self, server: "Server") -> None:
        self._server = server
        ProcessCollector(registry=server.metrics)

    def collect(self) -> Iterator[Metric]:
        server, registry, door = self._server, self._server.registry, self._server.websocket
        instances = GaugeMetricFamily(
            "discovery_instances", "Instances, by status", labels=["namespace", "service", "status"]
        )
        for service in registry.services.values():
            for status, count in ({Status.UP: 0} | service.statuses).items():
                instances.add_metric([*service.key, status.value], count)
        yield instances
        for name, text, value in (
            (
                "services",
                "Services that have instances",
                sum(bool(s.entries) for s in registry.services.values()),
            ),
            ("connections", "Open connections, at every door", server.operations.connections),
            ("clients", "Connected native clients", len(door.connections)),
            ("subscriptions", "Subscriptions", sum(map(len, registry.watchers.values()))),
            ("stored_rows", "Rows in the store", len(server.database.items)),
            ("stale", "1 while this node may be missing changes", registry.stale),
        ):
            yield GaugeMetricFamily(f"discovery_{name}", text, value=value)
        for name, text, value in (
            ("requests", "Requests from native clients", door.requests),
            ("pushes", "Pushes to native clients", door.pusher.pushes),
            ("dropped_clients", "Native clients that stopped answering pings", door.dropped),
        ):
            yield CounterMetricFamily(f"discovery_{name}", text, value=value)
        responses = CounterMetricFamily(
            "discovery_http_responses", "HTTP responses, by status", labels=["code"]
        )
        for code, count in server.responses.items():
            responses.add_metric([str(code)], count)
        yield responses
