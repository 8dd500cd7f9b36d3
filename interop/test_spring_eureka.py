"""A Python caller, and a Eureka server with default settings: it answers from a cache up to 30 s old."""

from discovery import Discovery
from discovery.integrations.requests import LoadBalancedSession
from interop.spring_fleet import CACHES_SECONDS, Replica, Spring, Traffic, default_registry
from tests.support import wait_until


def test_a_rolling_deploy_with_the_default_drain_and_retries_loses_nothing(keep):
    registry = keep(default_registry("eureka"))
    caller = keep(Discovery(registry.url))
    session = keep(LoadBalancedSession(caller))

    def start():
        return keep(Replica(registry)).wait_until_registered(caller)

    old, new = [start() for _ in range(3)], []
    wait_until(lambda: len(caller.client.get_instances("orders")) == 3, CACHES_SECONDS)
    with Traffic(lambda: session.get("http://orders/hello")) as traffic:
        for replica in old:
            new.append(start())
            replica.terminate()
            replica.process.wait(25)
        traffic.wait_until_reaching(new)
    assert not traffic.failures


def test_a_java_provider_stays_listed_while_the_server_restarts_empty(keep):
    registry = keep(default_registry("eureka"))
    keep(Spring(registry)).wait_until_started()
    caller = keep(Discovery(registry.url))
    session = keep(LoadBalancedSession(caller))
    wait_until(lambda: caller.client.get_instances("billing"), CACHES_SECONDS)

    with Traffic(lambda: session.get("http://billing/hello")) as traffic:
        registry.kill()
        wait_until(lambda: caller.client.snapshot("billing").stale)
        registry.start_empty()
        wait_until(lambda: not caller.client.snapshot("billing").stale, CACHES_SECONDS)
        assert caller.client.get_instances("billing")
    assert traffic.answers
    assert not traffic.failures
