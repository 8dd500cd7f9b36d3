"""Python services in a Spring Cloud fleet. The settings here are those that docs/spring-cloud.md gives."""

import subprocess

import pytest
import requests

from discovery import Discovery, Registration
from interop.spring_fleet import CACHES_SECONDS, Replica, Spring, calls_through, default_registry
from tests.support import BIN, wait_until
from tests.support.registries import eureka, real_registry

SCHEMES = ["zookeeper", "consul", "eureka"]

DRAIN_FOR_DEFAULTS = {"zookeeper": 40, "consul": 40, "eureka": 100}
SHORT_DRAIN = {"zookeeper": {"DISCOVERY_DRAIN": 10}, "consul": {"DISCOVERY_DRAIN": 10}, "eureka": {}}
SHORT_CACHES = {
    "spring.cloud.loadbalancer.cache.ttl": "5s",
    "spring.cloud.consul.discovery.query-passing": "true",
    "eureka.client.registry-fetch-interval-seconds": 5,
}
SHORT_SERVER_CACHE = {"eureka.server.response-cache-update-interval-ms": 3000}


def short_cache_registry(scheme):
    return eureka.Server(SHORT_SERVER_CACHE) if scheme == "eureka" else real_registry(scheme)


def wait_until_listed(discovery, name, count):
    wait_until(lambda: len(discovery.client.get_instances(name)) == count, CACHES_SECONDS, f"{count} {name}")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_default_settings_call_both_ways_and_deploy_with_a_long_drain(scheme, keep):
    registry = keep(default_registry(scheme))
    discovery, drain = keep(Discovery(registry.url)), DRAIN_FOR_DEFAULTS[scheme]
    old = [keep(Replica(registry, DISCOVERY_DRAIN=drain)).wait_until_registered(discovery) for _ in range(2)]
    spring = keep(Spring(registry))
    spring.wait_until_started()

    with calls_through(spring) as traffic:
        traffic.wait_until_reaching(old)
        # The hardest deploy: every replica is replaced at once, by one at another address.
        new = [keep(Replica(registry)).wait_until_registered(discovery) for _ in old]
        for replica in old:
            replica.terminate()
        for replica in old:
            replica.process.wait(drain + 30)
        assert traffic.reaching() == {replica.port for replica in new}
    assert not traffic.failures

    wait_until(lambda: new[0].get("/call/billing").text == "hello from Spring", CACHES_SECONDS)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_short_caches_drain_and_restart_each_replica(scheme, keep):
    registry = keep(short_cache_registry(scheme))
    replicas = [keep(Replica(registry, **SHORT_DRAIN[scheme])) for _ in range(2)]
    spring = keep(Spring(registry, SHORT_CACHES))
    spring.wait_until_started()

    def operate(action, replica):
        command = [BIN / "discovery", action, "orders", replica.id, "--url", registry.url]
        subprocess.run(command, check=True, timeout=60)

    with calls_through(spring) as traffic:
        traffic.wait_until_reaching(replicas)
        operate("drain", replicas[0])
        traffic.wait_until_reaching(replicas[1:])
        operate("resume", replicas[0])
        traffic.wait_until_reaching(replicas)
        for number, replica in enumerate(replicas):
            replica.terminate()
            replica.process.wait(60)
            replicas[number] = keep(Replica(registry, replica.port, **SHORT_DRAIN[scheme]))
            traffic.wait_until_reaching(replicas)
    assert not traffic.failures


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_side_reads_the_others_record_and_status(scheme, keep):
    registry = keep(short_cache_registry(scheme))
    metadata = {
        "zookeeper": "spring.cloud.zookeeper.discovery.metadata",
        "consul": "spring.cloud.consul.discovery.metadata",
        "eureka": "eureka.instance.metadata-map",
    }[scheme]
    properties = {f"{metadata}.zone": "b", "management.endpoints.web.exposure.include": "*"}
    spring = keep(Spring(registry, SHORT_CACHES | properties))
    discovery = keep(Discovery(registry.url))
    me = Registration(
        service_id="Ledger", host="127.0.0.1", port=8443, secure=True, weight=3, metadata={"zone": "a"}
    )
    discovery.registry.register(me)
    spring.wait_until_started()

    [seen] = wait_until(lambda: spring.get("/instances/Ledger").json(), CACHES_SECONDS)
    assert seen["uri"] == "https://127.0.0.1:8443"
    assert seen["metadata"]["zone"] == "a"
    if scheme != "consul":  # which has a field for weights, one that Spring does not read
        assert seen["metadata"]["weight"] == "3"

    wait_until_listed(discovery, "billing", 1)
    billing = discovery.choose("billing")
    assert (billing.uri, billing.metadata["zone"]) == (f"http://127.0.0.1:{spring.port}", "b")

    with requests.Session() as session:
        session.trust_env = False
        for status, count in (("OUT_OF_SERVICE", 0), ("UP", 1)):
            session.post(
                f"{billing.uri}/actuator/serviceregistry", json={"status": status}
            ).raise_for_status()
            wait_until_listed(discovery, "billing", count)
    spring.terminate()
    wait_until_listed(discovery, "billing", 0)
