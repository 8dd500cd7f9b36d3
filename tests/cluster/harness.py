"""Real registry nodes on a real etcd: on loopback, or each on a host of a `Lan`."""

import contextlib
import json
import signal
import sys
import uuid

import requests

from discovery import Discovery
from discovery.errors import RegistryUnavailableError
from tests.support import Process, free_port, wait_until
from tests.support.registries import native

TOKEN = "a-token-for-tests-only"


class Node(native.Server):
    def __init__(self, etcd_url, *arguments, host=None, nacos=False):
        """`host` is a network namespace to run in."""
        if nacos:
            self.nacos_port = free_port(also=[1000])
            arguments += ("--nacos-port", self.nacos_port)
        super().__init__(*arguments, env={"DISCOVERY_SERVER_ADMIN_TOKEN": TOKEN})
        self.etcd_url, self.host = etcd_url, host
        self.ip = host.address if host else "127.0.0.1"
        self.address = f"{self.ip}:{self.port}"

    @property
    def url(self):
        return f"native://{self.address}?token={TOKEN}"

    @property
    def http(self):
        return f"http://{self.address}"

    def launch(self):
        where = ("--host", self.ip, "--port", self.port, "--data-dir", self.folder, "--etcd", self.etcd_url)
        spawn = self.host.spawn if self.host else Process
        return spawn(sys.executable, "-m", "discovery", "serve", *where, *self.arguments, env=self.env)

    def stop(self):
        self.process.signal(signal.SIGTERM)
        assert self.process.wait() == 0
        self.kill()

    def kill(self):
        output = self.process.output if self.process else ""
        super().kill()
        assert "Traceback" not in output, output

    def request(self, method, path, body=None, token=TOKEN, timeout=20):
        with requests.Session() as session:
            session.trust_env = False
            headers = {"Authorization": f"Bearer {token}"}
            try:
                return session.request(method, self.http + path, json=body, headers=headers, timeout=timeout)
            except requests.RequestException as error:
                raise RegistryUnavailableError(str(error)) from None

    def call(self, method, path, body=None):
        response = self.request(method, path, body)
        if response.status_code == 503:
            raise RegistryUnavailableError(response.text)
        assert response.ok, response.text
        return response.json()

    def listed(self, service):
        """Instances of every status, by id."""
        instances = self.call("GET", f"/v1/services/{service}/instances?all=true")
        return {each["instance_id"]: each for each in instances}

    def instances(self, service):
        """As the console has them, each with its holder."""
        return self.call("GET", f"/v1/instances?service={service}")["items"]

    @property
    def health(self):
        return self.request("GET", "/healthz").json()["status"]

    @property
    def members(self):
        return self.call("GET", "/v1/summary")["cluster"]["nodes"]

    @property
    def own_row(self):
        return next(each for each in self.members if each["self"])


class Nodes(contextlib.ExitStack):
    """A cluster under a prefix of its own, so that several can share one etcd."""

    def __init__(self, etcd, *arguments, hosts=(None, None, None), query="", nacos=False):
        super().__init__()
        self.etcd, self.prefix = etcd, f"/{uuid.uuid4().hex[:8]}"
        self.etcd_url = etcd.url + self.prefix + query
        self.nodes = [Node(self.etcd_url, *arguments, host=host, nacos=nacos) for host in hosts]
        self.url = f"native://{','.join(node.address for node in self)}?token={TOKEN}"

    def __iter__(self):
        return iter(self.nodes)

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            for node in self:
                self.callback(node.close)
            self.start(*self)
            self.wait_until_whole()
            undo.pop_all()
        return self

    def start(self, *nodes):
        for node in nodes:
            node.process = node.launch()
        for node in nodes:
            node.wait_until_ready()

    def wait_until_whole(self):
        whole = ["serving"] * len(self.nodes)
        for node in self:
            wait_until(lambda node=node: [each["state"] for each in node.members] == whole, 40, "every node")

    def client(self, node=None, **settings):
        """An SDK that knows every node, or just this one."""
        return self.enter_context(Discovery(node.url if node else self.url, disk_cache=False, **settings))

    def nacos_client(self, *nodes):
        addresses = ",".join(f"{node.ip}:{node.nacos_port}" for node in nodes or self)
        return self.enter_context(Discovery(f"nacos://nacos:{TOKEN}@{addresses}", disk_cache=False))

    def agree(self, service, expected, timeout=20):
        """Wait until every running node lists just these ids, and is not stale."""
        running = [node for node in self if node.process]
        seen, expected = [], set(expected)

        def agreed():
            seen[:] = [(node.health, set(node.listed(service))) for node in running]
            return seen == [("ok", expected)] * len(running)

        try:
            wait_until(agreed, timeout)
        except AssertionError:
            raise AssertionError(f"after {timeout} s the nodes list {seen}, not {expected}") from None

    def revision(self):
        return json.loads(self.etcd.ctl("get", "-w", "json", "nothing"))["header"]["revision"]


class Watcher:
    """A subscriber that remembers every instance that it saw leave."""

    def __init__(self, discovery, service):
        self.snapshot, self.left = None, []
        self.subscription = discovery.client.subscribe(service, self._hear)
        wait_until(lambda: self.snapshot)

    def _hear(self, snapshot):
        before, self.snapshot = self.ids, snapshot
        self.left += before - self.ids

    @property
    def ids(self):
        return {each.instance_id for each in self.snapshot.instances} if self.snapshot else set()
