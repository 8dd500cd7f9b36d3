"""What the Spring Cloud runs share: the Spring service, Python replicas, and traffic between them."""

import collections
import contextlib
import signal
import threading
from pathlib import Path

import requests

from discovery import Registration, Status
from tests.support import free_port, wait_until
from tests.support.java import start_java
from tests.support.registries import eureka, real_registry
from tests.support.rolling import UVICORN, App

# Long enough for each of Spring's and Eureka's default caches to turn over, one after the other.
CACHES_SECONDS = 150


def default_registry(scheme):
    return eureka.Server(properties={}) if scheme == "eureka" else real_registry(scheme)


class Service:
    """A process that serves HTTP on loopback."""

    process = port = None

    def get(self, path):
        with requests.Session() as session:
            session.trust_env = False
            return session.get(f"http://127.0.0.1:{self.port}{path}", timeout=30)

    def terminate(self):
        self.process.signal(signal.SIGTERM)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.close()


class Spring(Service):
    """examples/java/spring, registered as `billing`."""

    def __init__(self, registry, properties=None):
        self.port = free_port()
        address = {
            "consul": {"spring.cloud.consul.host": "127.0.0.1", "spring.cloud.consul.port": registry.port},
            "eureka": {"eureka.client.service-url.defaultZone": f"http://127.0.0.1:{registry.port}/eureka/"},
            "zookeeper": {"spring.cloud.zookeeper.connect-string": f"127.0.0.1:{registry.port}"},
        }[registry.scheme]
        properties = {"server.port": self.port, **address, **(properties or {})}
        self.process = start_java(
            "spring", "example.SpringService", profile=registry.scheme, properties=properties
        )

    def wait_until_started(self):
        self.process.wait_for_output("Started SpringService", timeout=180)


class Replica(Service):
    """spring_orders.py under uvicorn, registered as `orders`."""

    def __init__(self, registry, port=None, **env):
        command, folder = f"{UVICORN} spring_orders:app", Path(__file__).parent
        self.process = App(command, registry.url, "orders", env, folder, port)
        self.port = self.process.port
        self.id = f"orders-127.0.0.1-{self.port}"

    def wait_until_registered(self, discovery):
        """Asks for this one entry, which Eureka does not answer from its cache."""
        entry = Registration(service_id="orders", host="127.0.0.1", port=self.port)
        self.process.wait_for(lambda: discovery.registry.get_status(entry) is Status.UP)
        return self


class Traffic:
    """Makes `call` about a hundred times a second, and counts who answered."""

    def __init__(self, call):
        self.answers, self.failures = collections.Counter(), []
        self._call, self._done = call, threading.Event()
        self._thread = threading.Thread(target=self._run)

    def _run(self):
        while not self._done.wait(0.01):
            try:
                response = self._call()
                response.raise_for_status()
                self.answers[response.text] += 1
            except Exception as error:
                self.failures.append(repr(error))

    def reaching(self):
        """The ports that the next twenty calls reach."""
        before = self.answers.copy()
        wait_until(lambda: self.failures or self.answers.copy().total() >= before.total() + 20, 60)
        assert not self.failures
        return {int(answer.split()[-1]) for answer in self.answers.copy() - before}

    def wait_until_reaching(self, replicas):
        ports = {replica.port for replica in replicas}
        wait_until(lambda: self.reaching() == ports, CACHES_SECONDS, f"calls to reach just {ports}")

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._done.set()
        self._thread.join()
        print(f"{self.answers.total()} calls answered, {len(self.failures)} failed")


@contextlib.contextmanager
def calls_through(spring):
    """Traffic that Spring's load balancer, which does not retry, carries to `orders`."""
    wait_until(lambda: spring.get("/call/orders").ok, CACHES_SECONDS, "Spring to find orders")
    with Traffic(lambda: spring.get("/call/orders")) as traffic:
        yield traffic
