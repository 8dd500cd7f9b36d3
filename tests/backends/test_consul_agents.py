"""A real server with a real client agent beside it."""

import time

import pytest

from discovery import Discovery, Status, UnsupportedError
from tests.support import wait_until
from tests.support.registries.consul import Server


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="module")
def shared_agent(server):
    with Server(join=server) as agent:
        yield agent


@pytest.fixture
def agent(shared_agent):
    yield shared_agent
    if shared_agent.process:
        shared_agent.thaw()


@pytest.fixture
def operator(server):
    with Discovery(server.url) as operator:
        yield operator


def test_a_drain_reaches_an_agent_that_the_operator_cannot(agent, operator, me):
    with Discovery(agent.url) as app:
        app.registry.register(me)
        operator.backend.set_drained(*me.key, True)
        assert f"_service_maintenance:{me.instance_id}" in agent.api("GET", "agent/checks").json()
        assert operator.registry.get_status(me) is Status.OUT_OF_SERVICE
        operator.backend.set_drained(*me.key, False)
        assert operator.registry.get_status(me) is Status.UP


def test_a_java_instances_drain_needs_its_agent_and_says_so(server, agent, operator, me):
    name, node = me.service_id, agent.config["node_name"]
    for each, port in ((server, 80), (agent, 81)):
        each.api("PUT", "agent/service/register", json={"Name": name, "ID": "java", "Port": port})
    with pytest.raises(UnsupportedError, match=node):
        operator.backend.set_drained(name, f"java@{node}", True)
    with Discovery(f"{server.url},127.0.0.1:{agent.port}") as both:
        both.backend.set_drained(name, f"java@{node}", True)
        assert [instance.port for instance in both.client.get_instances(name)] == [80]


def test_an_entry_moves_off_a_frozen_agent_without_a_gap(server, agent, operator, me):
    def nodes():
        return len(server.api("GET", f"health/service/{me.service_id}").json())

    seen = []
    with Discovery(f"{agent.url},127.0.0.1:{server.port}?ttl=3", timeout=1) as app:
        app.registry.register(me)
        operator.client.subscribe(me.service_id, seen.append)
        agent.freeze()
        wait_until(lambda: nodes() == 2)
        assert app.client.get_instances(me.service_id) == (me.to_instance(),)
        agent.thaw()
        wait_until(lambda: "TTL expired" in server.api("GET", f"health/service/{me.service_id}").text)
        assert operator.backend.get_instances(me.service_id) == [me.to_instance()]
        assert all(snapshot.instances == (me.to_instance(),) for snapshot in seen)
    wait_until(lambda: not seen[-1].instances)


def test_an_agent_that_restarts_with_its_ttls_run_out_costs_no_instance(agent, operator, me):
    seen = []
    with Discovery(f"{agent.url}?ttl=3") as app:
        app.registry.register(me)
        operator.client.subscribe(me.service_id, seen.append)
        agent.kill()
        killed_at = time.monotonic()
        wait_until(lambda: seen and seen[-1].stale and time.monotonic() > killed_at + 3)
        agent.start()
        # The catalog can look healthy before the agent has reported the TTL that ran out.
        heartbeat = f"service:{me.instance_id}"
        wait_until(lambda: agent.api("GET", "agent/checks").json()[heartbeat]["Status"] == "passing")
        wait_until(lambda: operator.registry.get_status(me) is Status.UP and not seen[-1].stale)
        assert all(snapshot.instances == (me.to_instance(),) for snapshot in seen)
