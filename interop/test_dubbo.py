"""Dubbo 3 and Python on one ZooKeeper. Dubbo will not bind to loopback, so tests use a network namespace."""

from urllib.parse import quote_plus

import msgspec
import pytest
import requests

from discovery import Discovery, Status
from discovery.backends.dubbo import DubboRegistration
from tests.support import wait_until
from tests.support.java import build
from tests.support.namespaces import Lan
from tests.support.registries import real_registry

SERVICE = "eu/example.Greeter:1.0"
PORT = 50051


@pytest.fixture
def host():
    build("dubbo")  # while Maven can still reach its repository
    with Lan() as lan, lan.host().entered() as host:
        yield host


@pytest.fixture
def server(host):
    with real_registry("dubbo") as server:
        yield server


@pytest.fixture
def python(server):
    with Discovery(server.url, name="greeter-python") as discovery:
        yield discovery


@pytest.fixture
def dubbo(java, host, server, tmp_path):
    def start(main, **properties):
        common = {"registry": f"zookeeper://127.0.0.1:{server.port}", "host": host.address, "port": PORT}
        return java("dubbo", f"example.{main}", properties=common | {"user.home": tmp_path} | properties)

    return start


def wait_for_providers(consumer, *providers, answer=""):
    def latest():
        return [line for line in consumer.output.splitlines() if line.startswith("PROVIDERS")][-1:]

    wanted = f"PROVIDERS [{', '.join(providers)}] ANSWER {answer}"
    consumer.wait_for(lambda: any(line.startswith(wanted) for line in latest()), 120, wanted)


def greet(instance):
    """Triple also speaks JSON over HTTP/1.1."""
    with requests.Session() as session:
        session.trust_env = False
        headers = {"tri-service-group": "eu", "tri-service-version": "1.0"}
        url = f"http://{instance.address}/example.Greeter/greet"
        return session.post(url, json=["Python"], headers=headers, timeout=30).json()


def test_python_sees_a_java_provider_with_its_overrides(dubbo, python, server, host):
    def weights():
        return [instance.weight for instance in python.client.get_instances(SERVICE)]

    assert weights() == []
    provider = dubbo("Provider", protocol="dubbo").wait_for_output("READY", 120)
    (instance,) = wait_until(lambda: python.client.get_instances(SERVICE))
    assert (instance.uri, instance.weight) == (f"dubbo://{host.address}:{PORT}", 1)
    assert instance.metadata["methods"] == "greet"
    (process,) = wait_until(lambda: python.client.get_instances("greeter-provider"))
    assert process.uri == instance.uri
    assert python.client.get_services() == [SERVICE, "greeter-provider"]

    with server.client() as admin:
        rule = "override://0.0.0.0/example.Greeter?category=configurators&group=eu&version=1.0&weight=250"
        admin.create(path := f"/dubbo/example.Greeter/configurators/{quote_plus(rule)}", makepath=True)
        wait_until(lambda: weights() == [2.5])
        admin.delete(path)
        wait_until(lambda: weights() == [1])

        path = "/dubbo/config/dubbo/example.Greeter:1.0:eu.configurators"
        item = {"side": "provider", "addresses": [instance.address], "parameters": {"weight": 50}}
        document = {"configVersion": "v2.7", "key": SERVICE, "enabled": True, "configs": [item]}
        admin.create(path, msgspec.yaml.encode(document), makepath=True)
        wait_until(lambda: weights() == [0.5])
        # Dubbo reads the document as we do: the provider announces the new weight itself.
        wait_until(lambda: "weight%3D50" in "".join(admin.get_children("/dubbo/example.Greeter/providers")))

    provider.popen.terminate()
    wait_until(lambda: weights() == [], 60)


def test_python_sees_a_provider_that_registers_only_its_application(dubbo, python, server, host):
    only = {"dubbo.application.register-mode": "instance", "dubbo.application.metadata-type": "remote"}
    dubbo("Provider", **only).wait_for_output("READY", 120)
    (instance,) = wait_until(lambda: python.client.get_instances(SERVICE))
    with server.client() as admin:
        assert not admin.exists("/dubbo/example.Greeter/providers")
    assert instance.uri == f"tri://{host.address}:{PORT}"
    assert greet(instance) == "Hello Python, from Java"
    assert not python.client.get_instances("eu/example.Greeter:2.0")


def test_a_java_consumer_follows_a_python_provider(dubbo, python, host):
    consumer = dubbo("Consumer")
    wait_for_providers(consumer)
    (listed,) = wait_until(lambda: python.client.snapshot(SERVICE).all_instances)
    assert listed.metadata["dubbo.category"] == "consumers"
    assert listed.metadata["application"] == "greeter-consumer"

    # Dubbo connects to a provider as soon as it learns of it. This one stays out of the registry itself.
    dubbo("Provider", registry="N/A").wait_for_output("READY", 120)
    me = DubboRegistration(
        service_id=SERVICE,
        host=host.address,
        port=PORT,
        scheme="tri",
        weight=2,
        methods=("greet",),
        metadata={"zone": "a", "note": "é ü=&"},
    )
    python.registry.register(me)
    wait_for_providers(consumer, f"{me.address}*200", answer="Hello Dubbo")
    python.registry.register(me := me.replace(weight=0.5))
    wait_for_providers(consumer, f"{me.address}*50", answer="Hello Dubbo")

    for take_out in [
        lambda out: python.backend.set_drained(*me.key, out),
        lambda out: python.registry.set_status(me, Status.OUT_OF_SERVICE if out else Status.UP),
        lambda out: python.registry.deregister(me) if out else python.registry.register(me),
    ]:
        take_out(True)
        wait_for_providers(consumer, answer="none")
        take_out(False)
        wait_for_providers(consumer, f"{me.address}*50", answer="Hello Dubbo")


def test_python_drains_a_java_provider_from_a_java_consumer(dubbo, python, host):
    for port in (PORT, PORT + 1):
        dubbo("Provider", protocol="dubbo", port=port).wait_for_output("READY", 120)
    consumer = dubbo("Consumer", **{"dubbo.application.service-discovery.migration": "FORCE_INTERFACE"})
    both = [f"{host.address}:{port}*100" for port in (PORT, PORT + 1)]
    wait_for_providers(consumer, *both, answer="Hello Dubbo")
    first = min(python.client.get_instances(SERVICE), key=lambda instance: instance.port)
    python.backend.set_drained(*first.key, True)
    wait_for_providers(consumer, both[1], answer="Hello Dubbo")
    python.backend.set_drained(*first.key, False)
    wait_for_providers(consumer, *both, answer="Hello Dubbo")
    wait_until(lambda: len(python.client.get_instances(SERVICE)) == 2)
