"""Three real nodes act as one registry."""

import http.server
import json
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from discovery import Discovery, Registration, Status
from discovery.errors import RegistryUnavailableError
from tests.cluster.harness import TOKEN, Node, Nodes, Watcher
from tests.support import free_port, wait_until
from tests.support.etcd import Etcd, EtcdCluster
from tests.support.registries import native


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as etcd:
        yield etcd


@pytest.fixture(scope="module")
def cluster(etcd):
    with Nodes(etcd, nacos=True) as cluster:
        yield cluster


@pytest.fixture
def name():
    return f"s{uuid.uuid4().hex[:8]}"


def instance(service, instance_id, **fields):
    return Registration(service_id=service, instance_id=instance_id, host="127.0.0.1", port=9, **fields)


def lease(node, service, ttl, **fields):
    body = {"instance_id": "a", "host": "127.0.0.1", "port": 9, "ttl": ttl, **fields}
    node.call("POST", f"/v1/services/{service}/instances", body)
    return f"/v1/services/{service}/instances/a"


def test_changes_on_one_node_are_pushed_by_another(cluster, name):
    a, b, _ = cluster
    with Discovery(a.url) as owner, Discovery(b.url) as caller:
        watcher = Watcher(caller, name)
        owner.registry.register(me := instance(name, "a/1 é", metadata={"zone": "ü"}, weight=2))
        wait_until(lambda: watcher.snapshot.instances == (me.to_instance(),))
        owner.registry.set_status(me, Status.OUT_OF_SERVICE)
        wait_until(lambda: not watcher.ids and watcher.snapshot.known)
        owner.registry.deregister(me)
        wait_until(lambda: not watcher.snapshot.known)
        with Discovery(a.url, namespace="other") as other:
            other.registry.register(instance(name, "elsewhere"))
            owner.registry.register(me)
            cluster.agree(name, {"a/1 é"})


def test_a_crashed_providers_instances_leave_every_node(cluster, name, spawn):
    script = (
        "import sys, time; from discovery import *; d = Discovery(sys.argv[1]);"
        "d.registry.register_all(Registration(service_id=sys.argv[2], instance_id=str(n), host='h', port=9)"
        " for n in range(1500)); time.sleep(100)"
    )
    provider = spawn(sys.executable, "-c", script, cluster.nodes[0].url, name)
    cluster.agree(name, map(str, range(1500)))
    provider.close()
    cluster.agree(name, ())


@pytest.mark.parametrize("first_to_leave", [0, 1])
def test_an_id_held_through_two_nodes_stays_until_both_are_gone(cluster, name, spawn, first_to_leave):
    script = (
        "import sys, time; from discovery import *; d = Discovery(sys.argv[1]);"
        "d.registry.register(Registration(service_id=sys.argv[2], instance_id='a', host='h',"
        " port=int(sys.argv[3]))); time.sleep(100)"
    )
    with Discovery(cluster.nodes[2].url) as caller:
        watcher, providers = Watcher(caller, name), []

        def everywhere_on(port):
            wait_until(lambda: all(node.listed(name).get("a", {}).get("port") == port for node in cluster))

        for number in (0, 1):
            providers.append(
                spawn(sys.executable, "-c", script, cluster.nodes[number].url, name, 1000 + number)
            )
            everywhere_on(1000 + number)
        providers.pop(first_to_leave).close()
        everywhere_on(1001 - first_to_leave)
        assert not watcher.left
        providers.pop().close()
        cluster.agree(name, ())


def test_a_rest_lease_is_renewed_at_any_node_without_writing_to_etcd(cluster, name, etcd):
    a, b, c = cluster

    def written_at():
        keys = json.loads(
            etcd.ctl("get", "-w", "json", "--prefix", f'{cluster.prefix}/v1/registrations/["public","{name}"')
        )
        return keys["kvs"][0]["mod_revision"]

    def renew_at(nodes, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for node in nodes:
                assert node.call("PUT", f"{path}/lease") == {"ttl": 2}
                time.sleep(0.05)

    with Discovery(c.url) as caller:
        watcher = Watcher(caller, name)
        path = lease(a, name, ttl=2)
        cluster.agree(name, {"a"})
        before = written_at()
        renew_at([a, b, c], 1)
        assert written_at() == before
        renew_at([b], 4)  # the node that granted it hears no more of it
        assert not watcher.left
        cluster.agree(name, ())
        assert [node.request("PUT", f"{path}/lease").status_code for node in cluster] == [404] * 3


def test_a_rest_lease_is_changed_and_revoked_at_any_node(cluster, name):
    a, b, c = cluster
    path = lease(a, name, ttl=60)
    cluster.agree(name, {"a"})
    b.call("PUT", f"{path}/lease")
    lease(a, name, ttl=90, weight=5)
    wait_until(lambda: all(node.listed(name)["a"]["weight"] == 5 for node in cluster))
    assert b.call("PUT", f"{path}/lease") == {"ttl": 90}
    c.call("DELETE", path)
    assert not c.listed(name)
    cluster.agree(name, ())
    assert [node.request("PUT", f"{path}/lease").status_code for node in cluster] == [404] * 3


def test_a_request_sees_what_another_node_has_just_answered(cluster, name):
    a, b, c = cluster
    with Discovery(a.url) as owner, Discovery(b.url) as operator:
        for number in range(15):
            path = lease(a, name, ttl=60)
            b.call("PUT", f"{path}/lease")
            c.call("DELETE", path)
            lease(b, name, ttl=60)
            a.call("PUT", f"{path}/lease")
            c.call("DELETE", path)
            assert not c.listed(name)
            owner.registry.register(instance(f"{name}-held", str(number)))
            operator.backend.set_drained(f"{name}-held", str(number), True)
        assert b.request("DELETE", f"/v1/services/{name}-held/instances/0").status_code == 400
    cluster.agree(name, ())


def test_governance_from_all_nodes_at_once_loses_nothing(cluster, name):
    def add_splits(numbered):
        number, node = numbered
        for n in range(5):
            node.call(
                "PUT", f"/v1/services/{name}/splits", {"key": "v", "value": f"{number}.{n}", "percent": 1}
            )

    with ThreadPoolExecutor() as pool:
        list(pool.map(add_splits, enumerate(cluster)))
    for node in cluster:
        wait_until(lambda node=node: len(node.call("GET", f"/v1/services/{name}")["policy"]["splits"]) == 15)


def test_a_token_works_and_ends_on_every_node(cluster, name):
    a, b, c = cluster
    token = a.call("POST", "/v1/tokens", {"name": name, "role": "read"})["token"]
    wait_until(lambda: b.request("GET", "/v1/services", token=token).ok)
    b.call("DELETE", f"/v1/tokens/{name}")
    wait_until(lambda: c.request("GET", "/v1/services", token=token).status_code == 401)


def test_a_tokens_name_is_given_once_when_every_node_is_asked_at_once(cluster, name):
    with ThreadPoolExecutor() as pool:
        for number in range(10):
            grant = {"name": f"{name}-{number}", "role": "read"}
            answers = pool.map(lambda node, grant=grant: node.request("POST", "/v1/tokens", grant), cluster)
            assert sorted(answer.ok for answer in answers) == [False, False, True]


def test_a_nacos_configuration_entry_is_read_at_another_node(cluster, name):
    a, b, _ = (f"http://127.0.0.1:{node.nacos_port}/nacos/v1/cs/configs" for node in cluster)
    entry = {"dataId": name, "group": "DEFAULT_GROUP", "accessToken": TOKEN}
    with requests.Session() as session:
        session.trust_env = False
        assert session.post(a, params=entry, data={"content": "colour=green"}).text == "true"
        wait_until(lambda: session.get(b, params=entry).text == "colour=green")


def test_a_single_servers_export_is_imported(cluster, name):
    a, b, _ = cluster
    stored = [{"instance_id": str(n), "host": "db", "port": 9, "persistent": True} for n in range(400)]
    single = Node("")
    single.launch = lambda: native.Server.launch(single)
    with single:
        single.call("POST", f"/v1/services/{name}/instances", stored)
        single.call("POST", f"/v1/services/{name}/instances/7/drain")
        a.call("POST", "/v1/import", single.call("GET", "/v1/export"))
        wait_until(lambda: b.listed(name) == single.listed(name))
    assert b.listed(name)["7"]["status"] == "OUT_OF_SERVICE"


def test_health_checks_are_shared_out_and_every_node_learns_the_verdict(cluster, name):
    asked, status = [], [200]

    class Target(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, time.monotonic()))
            self.send_response_only(status[0])
            self.end_headers()

    def everywhere(wanted):
        return all(
            [each["status"] for each in node.listed(name).values()] == [wanted] * 12 for node in cluster
        )

    with http.server.ThreadingHTTPServer(("127.0.0.1", free_port()), Target) as target:
        threading.Thread(target=target.serve_forever, args=(0.05,), daemon=True).start()
        where = {"host": "127.0.0.1", "port": target.server_port, "persistent": True}
        checks = [{"kind": "http", "path": f"/{n}", "interval": 0.5} for n in range(12)]
        stored = [{"instance_id": str(n), "check": check, **where} for n, check in enumerate(checks)]
        cluster.nodes[0].call("POST", f"/v1/services/{name}/instances", stored)
        wait_until(lambda: everywhere("UP"))
        asked.clear()
        wait_until(lambda: len(asked) >= 36)
        for check in checks:  # three nodes that all checked it would leave shorter gaps
            times = [when for path, when in asked if path == check["path"]]
            assert len(times) < 3 or (times[-1] - times[0]) / (len(times) - 1) > 0.3
        status[0] = 500
        wait_until(lambda: everywhere("DOWN"))
        target.shutdown()
    for n in range(12):
        cluster.nodes[1].call("DELETE", f"/v1/services/{name}/instances/{n}")


def test_nodes_with_their_clients_and_lag_are_in_the_metrics(cluster, name):
    a, b, _ = cluster

    def of_a():
        families = text_string_to_metric_families(b.request("GET", "/metrics").text)
        samples = [each for family in families for each in family.samples]
        prefix = "discovery_cluster_node_"
        return {
            each.name.removeprefix(prefix): each.value
            for each in samples
            if each.labels.get("node") == a.address
        }

    with Discovery(a.url) as owner:
        owner.registry.register(instance(name, "a"))
        wait_until(lambda: of_a()["clients"] == of_a()["instances"] == of_a()["up"] == 1)
        assert 0 < of_a()["lag_seconds"] < 5


def test_a_malformed_key_in_etcd_harms_nothing_else(cluster, name, etcd):
    for key, value in (
        ("registrations/junk", "{}"),
        (f'registrations/["public","{name}","bad"]', '{"instance": {"port": 0}}'),
        ("nodes/junk", "junk"),
        ("elsewhere", "junk"),
    ):
        etcd.ctl("put", f"{cluster.prefix}/v1/{key}", value)
    with Discovery(cluster.url) as owner:
        owner.registry.register(instance(name, "good"))
        cluster.agree(name, {"good"})


def test_a_node_says_starting_until_it_has_loaded_and_an_emptied_etcd_is_filled_again(name):
    with Etcd() as etcd, Nodes(etcd, hosts=[None, None]) as cluster:
        a, b = cluster
        owner = cluster.client(a)
        owner.registry.register(instance(name, "before"))
        cluster.agree(name, {"before"})
        etcd.kill()
        b.kill()
        b.process = b.launch()
        assert wait_until(lambda: b.health) == "starting"
        assert b.request("GET", f"/v1/services/{name}/instances").status_code == 503
        with pytest.raises(RegistryUnavailableError):
            cluster.client(b).client.get_instances(name)
        etcd.start_empty()
        cluster.agree(name, {"before"})


def test_losing_members_of_etcd_one_at_a_time_stops_nothing(name):
    with EtcdCluster() as etcd, Nodes(etcd, hosts=[None, None]) as cluster:
        a, b = cluster
        owner, watcher = cluster.client(a), Watcher(cluster.client(b), name)
        for number, node in enumerate(cluster):
            in_use = node.call("GET", "/v1/summary")["cluster"]["etcd"]
            member = next(each for each in etcd.members if each.address == in_use)
            member.kill()
            owner.registry.register(instance(name, str(number)))
            cluster.agree(name, map(str, range(number + 1)))
            member.start()
        assert not watcher.left


def test_etcds_history_is_compacted(name):
    with Etcd() as etcd, Nodes(etcd, hosts=[None], query="?history=0.5") as cluster:
        old = cluster.revision()
        cluster.client().registry.register(instance(name, "a"))
        wait_until(lambda: "finished scheduled compaction" in etcd.process.output)

        def compacted():
            try:
                etcd.ctl("get", f"--rev={old}", "x")
            except AssertionError as error:
                return "compacted" in str(error)

        wait_until(compacted)
        cluster.agree(name, {"a"})


def test_two_nodes_that_advertise_one_address_do_not_fight(etcd, name):
    with Nodes(etcd, "--advertise", "127.0.0.1:9", hosts=[None]) as cluster:
        cluster.client().registry.register(instance(name, "a"))
        cluster.nodes.append(cluster.enter_context(Node(cluster.etcd_url, "--advertise", "127.0.0.1:9")))
        cluster.wait_until_whole()
        cluster.agree(name, {"a"})


def test_a_refused_login_stops_the_node_with_a_clear_error():
    with Etcd("--bcrypt-cost=4") as etcd:
        for command in ("user add root:root", "user grant-role root root", "auth enable"):
            etcd.ctl(*command.split())
        node = Node(f"http://root:not-the-password@{etcd.address}")
        node.process = node.launch()
        assert node.process.wait() != 0
        output = node.process.output
        node.close()
    assert "refused this node's login" in output
    assert "not-the-password" not in output and TOKEN not in output
