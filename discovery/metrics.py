"""The SDK's Prometheus metrics, in prometheus-client's default registry. Loaded only if `metrics` is on."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import REGISTRY, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from discovery.balancing.events import BalancerEvent, Ejected, Finished, Picked, Retried

if TYPE_CHECKING:
    from discovery.balancing.balancer import Balancer

# No label names an instance: a large fleet's addresses would swamp Prometheus.
_COUNTERS = {
    Picked: Counter("discovery_client_picks", "Instances chosen", ["service"]),
    Retried: Counter("discovery_client_retries", "Calls sent to another instance", ["service"]),
    Ejected: Counter("discovery_client_ejections", "Instances taken out of rotation", ["service"]),
}
_ATTEMPTS = Histogram("discovery_client_attempt_seconds", "Attempts, by outcome", ["service", "outcome"])

_balancers: "weakref.WeakSet[Balancer]" = weakref.WeakSet()


def observe(balancer: "Balancer") -> None:
    balancer.add_listener(_count)
    _balancers.add(balancer)


def _count(event: BalancerEvent) -> None:
    if isinstance(event, Finished):
        _ATTEMPTS.labels(event.instance.service_id, event.outcome).observe(event.seconds)
    elif counter := _COUNTERS.get(type(event)):
        counter.labels(event.instance.service_id).inc()


class _Services(Collector):
    """Read at each scrape, for the services that this process calls."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        listed = GaugeMetricFamily("discovery_client_instances", "Callable instances", labels=["service"])
        ejected = GaugeMetricFamily(
            "discovery_client_ejected", "Instances out of rotation", labels=["service"]
        )
        stale = GaugeMetricFamily("discovery_client_stale", "1 while the list is stale", labels=["service"])
        # By name, since a series may appear only once however many `Discovery` objects there are.
        services = {
            name: (snapshot, service)
            for balancer in list(_balancers)
            for name, service in list(balancer.services.items())
            if (snapshot := balancer.client.peek(name))
        }
        for name, (snapshot, service) in services.items():
            listed.add_metric([name], len(snapshot.instances))
            ejected.add_metric([name], sum(not member.rotating for member in service.members()))
            stale.add_metric([name], snapshot.stale)
        yield from (listed, ejected, stale)


REGISTRY.register(_Services())
