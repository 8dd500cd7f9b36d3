"""Nacos' official clients, Spring Cloud Alibaba and Dubbo, with our server in Nacos' place.

They choose their own addresses, and will not have loopback, so all runs in a network namespace.
"""

import contextlib
import json
import signal
import socket
from pathlib import Path

import pytest
import requests

from discovery import Discovery, Registration
from discovery.backends.nacos import NacosConfig
from discovery.integrations.requests import LoadBalancedSession
from tests.support import free_port, require, wait_until
from tests.support.etcd import Etcd
from tests.support.java import build
from tests.support.namespaces import Lan
from tests.support.registries.nacos import Door, Server, call_http
from tests.support.rolling import FASTAPI, App

ORDERS = Registration(service_id="orders", host="127.0.0.1", port=8001)
TOKEN = "admin-secret"


@pytest.fixture(autouse=True)
def host():
    for example in ("alibaba", "dubbo"):
        build(example)  # while Maven can still reach its repository
    with Lan() as lan, lan.host().entered() as host:
        yield host


@pytest.fixture(params=["java", "python"])
def official(request, java, spawn, tmp_path):
    """Start one of the two programs that do the same with an official client."""

    def start(*doors):
        servers = ",".join(f"127.0.0.1:{door.nacos_port}" for door in doors)
        arguments = (servers, database.getsockname()[1], TOKEN)
        if request.param == "java":
            process = java("alibaba", "example.Client", *arguments, properties={"user.home": tmp_path})
        else:
            python = require("nacos-sdk-python", "run .ci/install-nacos")
            script = Path(__file__).with_name("nacos_sdk_client.py")
            process = spawn(python, script, *arguments, cwd=tmp_path, env={"HOME": tmp_path})
        return process.wait_for_output("\nready\n", 120)

    with socket.create_server(("127.0.0.1", 0)) as database:
        yield start


def guarded_door(*arguments):
    return Door(*arguments, env={"DISCOVERY_SERVER_ADMIN_TOKEN": TOKEN})


def printed(client, name):
    return [
        line.removeprefix(f"{name}=") for line in client.output.splitlines() if line.startswith(f"{name}=")
    ]


def wait_for_line(client, name, value):
    client.wait_for(lambda: printed(client, name)[-1:] == [value], 90, f"{name}={value}")


def wait_for_registrations(discovery):
    def found(name):
        return sorted(
            (each.port, each.weight, each.metadata) for each in discovery.backend.get_instances(name)
        )

    zone = {"zone": "a"}
    wait_until(lambda: found("single") == [(9001, 2, zone)], 90)
    wait_until(lambda: found("shop@@batch") == [(9002, 2, zone), (9003, 2, zone)], 90)
    wait_until(lambda: discovery.client.get_instances("database"), 90)


def publish(door, data_id, content):
    with NacosConfig(door.url, token=TOKEN) as config:
        config.publish(data_id, content)


def test_an_official_client_works_and_recovers_from_a_restart(official):
    with guarded_door() as door, Discovery(door.native_url, token=TOKEN) as python:
        client = official(door)
        wait_for_registrations(python)
        assert [printed(client, each) for each in ("services", "published", "overwritten")] == [
            ["[batch]"],
            ["true"],
            ["false"],
        ]
        python.registry.register_all([ORDERS, other := ORDERS.replace(port=8002)])
        wait_for_line(client, "orders", "[8001, 8002]")
        python.backend.set_drained(*other.key, True)
        wait_for_line(client, "orders", "[8001]")
        publish(door, "app", "one")
        wait_for_line(client, "app", "one")

        # The instance has no owner to bring it back, so it is missing when the client returns.
        pushes = len(printed(client, "orders"))
        door.kill()
        python.close()
        door.start()
        with Discovery(door.native_url, token=TOKEN) as python:
            wait_for_registrations(python)
            wait_until(lambda: is_subscribed(door), 90)
            python.registry.register(ORDERS.replace(port=8003))
            wait_for_line(client, "orders", "[8003]")
            assert "[]" not in printed(client, "orders")[pushes:]
            publish(door, "app", "two")
            wait_for_line(client, "app", "two")

            client.close()
            wait_until(lambda: not python.client.get_instances("single"))
            assert python.client.get_instances("database")


def ask_server(door, path):
    return call_http(door.port, "GET", path, headers={"Authorization": f"Bearer {TOKEN}"}).json()


def is_subscribed(door):
    return ask_server(door, "/v1/services/orders/consumers")["total"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_an_official_client_moves_to_another_node(official, number):
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd())
        doors = [stack.enter_context(guarded_door("--etcd", etcd.url)) for _ in range(2)]
        client = official(*doors)
        leaving, staying = doors if is_subscribed(doors[0]) else doors[::-1]
        python = stack.enter_context(Discovery(staying.native_url, token=TOKEN))
        wait_for_registrations(python)
        sizes = []
        python.client.subscribe("single", lambda snapshot: sizes.append(len(snapshot.instances)))

        leaving.process.signal(number)
        leaving.process.wait()
        python.registry.register(ORDERS)
        wait_for_line(client, "orders", "[8001]")
        publish(staying, "app", "moved")
        wait_for_line(client, "app", "moved")
        wait_until(lambda: '"nacos"' in json.dumps(ask_server(staying, "/v1/instances?service=single")), 90)
        assert set(sizes) == {1}


@pytest.mark.parametrize("server_class", [Door, Server], ids=["our-door", "nacos"])
def test_spring_cloud_alibaba_with_only_its_address_changed(java, tmp_path, server_class):
    def ask(path):
        with contextlib.suppress(requests.ConnectionError):
            return call_http(port, "GET", path)

    def follows_configuration(greeting):
        wait_until(lambda: publish(server, "billing.properties", f"greeting={greeting}") or True)
        billing.wait_for(lambda: (reply := ask("/greeting")) and reply.text == greeting, 120, greeting)

    def calls_both_ways():
        billing.wait_for(lambda: ask("/call/orders"), 120, "Spring to call Python")
        wait_until(lambda: python.backend.get_instances("billing"), 90)
        wait_until(lambda: python.client.get_instances("billing"))
        with LoadBalancedSession(python) as session:
            assert "orders" in session.get("http://billing/services", timeout=30).json()

    with (
        server_class() as server,
        Discovery(server.url) as python,
        App(FASTAPI, server.url, "orders") as orders,
    ):
        wait_until(lambda: python.client.get_instances("orders"), 90)
        properties = {
            "spring.cloud.nacos.server-addr": server.url.removeprefix("nacos://"),
            "server.port": (port := free_port()),
            "user.home": tmp_path,
        }
        billing = java("alibaba", "example.Billing", properties=properties)
        calls_both_ways()
        follows_configuration("hello")

        server.kill()
        assert ask("/call/orders").ok
        server.start()
        calls_both_ways()
        follows_configuration("again")

        orders.close()
        billing.wait_for(lambda: ask("/instances/orders").json() == [], 30, "a push")
        billing.signal(signal.SIGTERM)
        wait_until(lambda: not python.client.get_instances("billing"), 90)


def test_dubbo_starts_with_our_server_as_its_registry(java, host, tmp_path):
    environment = {"DISCOVERY_SERVER_ADMIN_TOKEN": TOKEN, "DISCOVERY_SERVER_REGISTER_TOKEN": "dubbo-secret"}
    with Door(env=environment) as door, Discovery(door.native_url, token=TOKEN) as python:
        registry = f"{door.url}?username=dubbo&password=dubbo-secret"
        properties = {"registry": registry, "host": host.address, "port": 50051, "user.home": tmp_path}
        provider = java("dubbo", "example.Provider", properties=properties).wait_for_output("READY", 120)
        consumer = java("dubbo", "example.Consumer", properties=properties)
        consumer.wait_for_output(f"[{host.address}:50051*100] ANSWER Hello Dubbo, from Java", 120)
        assert {"greeter-provider", "providers:example.Greeter:1.0:eu"} <= set(python.client.get_services())
        with NacosConfig(door.url, token=TOKEN) as config:
            assert config.get("example.Greeter", "mapping").content == "greeter-provider"
        assert "lacks the role" not in provider.output + consumer.output
