import json
import uuid
from urllib.parse import quote_plus, unquote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from discovery import Discovery, Registration, Status, ValidationError
from discovery.backends.dubbo import DubboRegistration, records
from discovery.backends.dubbo.url import java_encode
from discovery.testing.contract import BackendContract
from tests.support import wait_until
from tests.support.registries import real_registry

KEY = "eu/demo.Billing:1.0"
EU = "group=eu&version=1.0"
A, B = "127.0.0.1", "127.0.0.2"


@pytest.fixture(scope="module")
def server():
    with real_registry("dubbo") as server:
        yield server


@pytest.fixture(scope="module")
def zk(server):
    with server.client() as client:
        yield client


class Fleet:
    """Writes what Dubbo and its console would, under a chroot of its own."""

    def __init__(self, server, zk):
        self.zk, self.root = zk, f"/{uuid.uuid4().hex}"
        self.url = server.url + self.root

    def put(self, path, data=""):
        text = data if isinstance(data, str) else json.dumps(data)
        return self.zk.create(f"{self.root}/{path}", text.encode(), makepath=True)

    def add(self, category, url, interface="demo.Billing"):
        return self.put(f"dubbo/{java_encode(interface)}/{category}/{java_encode(url)}")

    def provider(self, host=A, query=EU, interface="demo.Billing"):
        url = (
            f"tri://{host}:50051/{interface}?application=billing&interface={interface}&side=provider&{query}"
        )
        return self.add("providers", url, interface)

    def rule(self, query, address="0.0.0.0", protocol="override"):
        return self.add(
            "configurators", f"{protocol}://{address}/demo.Billing?category=configurators&{query}"
        )

    def process(self, host, revision="r1", storage="local"):
        metadata = {
            "dubbo.metadata.revision": revision,
            "dubbo.metadata.storage-type": storage,
            "dubbo.endpoints": json.dumps([{"port": 50051, "protocol": "tri"}]),
        }
        payload = {"@class": "org.apache.dubbo.registry.zookeeper.ZookeeperInstance", "metadata": metadata}
        return self.put(
            f"services/billing/{host}:50051", {"address": host, "port": 50051, "payload": payload}
        )

    def urls(self, category):
        return list(map(unquote_plus, self.zk.get_children(f"{self.root}/dubbo/demo.Billing/{category}")))


@pytest.fixture
def fleet(server, zk):
    return Fleet(server, zk)


@pytest.fixture
def d(fleet):
    with Discovery(fleet.url, disk_cache=False) as discovery:
        yield discovery


@pytest.fixture
def me():
    return DubboRegistration(service_id=KEY, host=A, port=50051, scheme="tri")


def weights(d, name=KEY):
    return {instance.host: instance.weight for instance in d.client.get_instances(name)}


def categories(d, name=KEY):
    instances = d.client.snapshot(name).all_instances
    return sorted(instance.metadata.get("dubbo.category", "providers") for instance in instances)


class TestContract(BackendContract):
    @pytest.fixture
    def url(self, server):
        return server.url


def test_encoding_is_javas():
    assert java_encode("a b*~$é/:") == "a+b*%7E%24%C3%A9%2F%3A"


def test_an_entry_is_what_dubbo_writes(d, fleet, me):
    d.registry.register(
        me.replace(application="billing", methods=("pay", "refund"), weight=2, metadata={"zone": "a"})
    )
    assert [url.rpartition("&discovery.tag=")[0] for url in fleet.urls("providers")] == [
        "tri://127.0.0.1:50051/demo.Billing?application=billing&category=providers&group=eu"
        "&interface=demo.Billing&methods=pay,refund&side=provider&version=1.0&weight=200&zone=a"
    ]


@given(
    service_id=st.sampled_from(["a", "g/a.B$C", "a:1", "g/h/a:1:2"]),
    host=st.sampled_from([A, "::1", "fd00::1:80"]),
    instance_id=st.text().filter(str.isprintable),
    weight=st.floats(0, 1e6),
    metadata=st.dictionaries(
        st.sampled_from(["weight", "enabled", "disabled", "group", "discovery.tag", "a b", "zone"]), st.text()
    ),
    scheme=st.sampled_from(["", "tri"]),
    secure=st.booleans(),
    status=st.sampled_from(Status),
)
def test_any_record_reads_back_the_same(**fields):
    me = Registration(port=1, **fields)
    assert records.read("providers", records.to_url(me, "app").node_name).instance == me.to_instance()


@pytest.mark.parametrize(
    "field",
    [
        {"service_id": "mapping"},
        {"service_id": "eu/"},
        {"service_id": "a:"},
        {"category": "provider"},
        {"methods": "pay"},
        {"application": "a&b"},
        {"parameters": {"version": "2"}},
        {"parameters": {"a": "b&c=d"}},
    ],
    ids=str,
)
def test_a_bad_field_is_named(d, me, field):
    with pytest.raises(ValidationError, match=next(iter(field))):
        d.registry.register(me.replace(**field))


def test_groups_and_versions_are_apart_unless_asked_for_together(d, fleet):
    for number, query in enumerate([EU, "group=eu&version=2.0", "group=us&version=1.0", ""], 1):
        fleet.provider(f"127.0.0.{number}", query)
    assert {
        name: sorted(int(host[-1]) for host in weights(d, name))
        for name in (KEY, "demo.Billing", "eu/demo.Billing:*", "eu,us/demo.Billing:1.0", "*/demo.Billing:*")
    } == {
        KEY: [1],
        "demo.Billing": [4],
        "eu/demo.Billing:*": [1, 2],
        "eu,us/demo.Billing:1.0": [1, 3],
        "*/demo.Billing:*": [1, 2, 3, 4],
    }
    assert d.client.get_services() == ["demo.Billing", KEY, "eu/demo.Billing:2.0", "us/demo.Billing:1.0"]


def test_a_wildcard_subscription_picks_up_new_interfaces_and_versions(d, fleet):
    sizes = {}
    with d.client.subscribe("*", lambda new: sizes.update({new.service_id: len(new.instances)})):
        fleet.provider()
        wait_until(lambda: sizes == {KEY: 1})
        fleet.provider(query="version=2")
        fleet.provider(query="", interface="demo.Outer$Inner")
        wait_until(lambda: sizes == {KEY: 1, "demo.Billing:2": 1, "demo.Outer$Inner": 1})


def test_a_category_or_version_that_empties_leaves_the_others(d, fleet, zk):
    nodes = {
        "providers": fleet.provider(),
        "consumers": fleet.add("consumers", f"consumer://{B}/demo.Billing?application=shop&{EU}"),
        "routers": fleet.add(
            "routers", f"route://0.0.0.0/demo.Billing?{EU}&rule={quote_plus('a = 1 => b = 2')}"
        ),
        "configurators": fleet.rule(f"{EU}&timeout=5", f"{A}:50051"),
    }
    fleet.provider(B, "group=eu&version=2.0")
    assert weights(d) == {A: 1}
    other = d.client.snapshot("eu/demo.Billing:2.0")
    shown = {
        each.metadata.get("dubbo.category"): each.metadata for each in d.client.snapshot(KEY).all_instances
    }
    assert shown["routers"]["rule"] == "a = 1 => b = 2"
    assert shown["configurators"]["dubbo.address"] == f"{A}:50051"
    assert shown[None]["timeout"] == "5"
    while nodes:
        assert categories(d) == sorted(nodes)
        zk.delete(nodes.pop(max(nodes)))
        wait_until(lambda: categories(d) == sorted(nodes))
    assert d.client.snapshot("eu/demo.Billing:2.0") is other


def test_python_registers_in_every_category(d, fleet, me):
    d.registry.register_all(
        [
            me,
            me.replace(instance_id="c", category="consumers", scheme="consumer"),
            me.replace(instance_id="r", category="routers", scheme="route", parameters={"rule": "%3D%3E"}),
            me.replace(instance_id="o", category="configurators", scheme="override", weight=3),
        ]
    )
    assert categories(d) == sorted(records.CATEGORIES)
    assert weights(d) == {A: 3}


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([(f"{EU}&weight=50",)], {A: 0.5, B: 0.5}),
        ([(f"{EU}&weight=50", "0.0.0.0", "absent")], {A: 0.5, B: 2}),
        ([(f"{EU}&weight=50", f"{A}:50051")], {A: 0.5, B: 2}),
        ([(f"{EU}&weight=50", f"{A}:1"), (f"{EU}&weight=50", A)], {A: 1, B: 2}),
        ([("group=eu&version=2.0&weight=50",), ("weight=50",)], {A: 1, B: 2}),
        ([(f"{EU}&weight=50&enabled=false",)], {A: 1, B: 2}),
        ([(f"{EU}&weight=50&application=shop",), (f"{EU}&weight=50&side=consumer",)], {A: 1, B: 2}),
        ([(f"{EU}&weight=50&application=billing&side=provider&~zone=b",)], {A: 1, B: 0.5}),
        ([(f"{EU}&weight=10&priority=10",), (f"{EU}&weight=20&priority=9",)], {A: 0.1, B: 0.1}),
        ([(f"{EU}&weight=10&priority=10",), (f"{EU}&weight=20", f"{A}:50051")], {A: 0.2, B: 0.1}),
        ([(f"{EU}&weight=50",), (EU, "0.0.0.0", "empty")], {A: 1, B: 2}),
        ([(f"{EU}&weight=-1",)], {A: 0, B: 0}),
        ([(f"{EU}&disabled=true", f"{B}:50051")], {A: 1}),
        ([(f"{EU}&disabled=false",)], {A: 1, B: 2, "127.0.0.4": 1}),
    ],
)
def test_overrides(d, fleet, zk, rules, expected):
    fleet.provider(A)
    fleet.provider(B, f"{EU}&weight=200&zone=b")
    fleet.provider("127.0.0.3", f"{EU}&enabled=false")
    fleet.provider("127.0.0.4", f"{EU}&disabled=true")
    nodes = [fleet.rule(*rule) for rule in rules]
    assert weights(d) == expected
    for node in nodes:
        zk.delete(node)
    wait_until(lambda: weights(d) == {A: 1, B: 2})


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ("{side: provider, parameters: {weight: 50}}", {A: 0.5, B: 0.5}),
        (f"{{side: provider, addresses: ['{B}:50051'], parameters: {{disabled: true}}}}", {A: 1}),
        (f"{{side: provider, addresses: [{B}], parameters: {{weight: 50}}}}", {A: 1, B: 0.5}),
        (f"{{side: consumer, providerAddresses: ['{B}:*'], parameters: {{weight: 50}}}}", {A: 1, B: 0.5}),
        ("{side: consumer, applications: [shop], parameters: {weight: 50}}", {A: 1, B: 1}),
        ("{side: provider, type: weight, enabled: false, parameters: {weight: 50}}", {A: 1, B: 1}),
        ("{side: provider, addresses: ['a:b'], parameters: {weight: 50}}", {A: 1, B: 1}),
        ("{unclosed", {A: 1, B: 1}),
    ],
)
def test_the_configuration_centres_rules(d, fleet, item, expected):
    fleet.provider(A)
    fleet.provider(B)
    document = f"configVersion: v2.7\r\nkey: {KEY}\r\nconfigs:\r\n- {item}\r\n"
    fleet.put("dubbo/config/dubbo/demo.Billing:1.0:eu.configurators", f"\ufeff{document}")
    assert weights(d) == expected


def test_an_applications_rule_is_followed(d, fleet, zk):
    fleet.provider()
    assert weights(d) == {A: 1}
    document = {"scope": "application", "key": "billing", "configs": [{"parameters": {"weight": 50}}]}
    node = fleet.put("dubbo/config/dubbo/billing.configurators", document)
    wait_until(lambda: weights(d) == {A: 0.5})
    zk.set(node, json.dumps(document | {"enabled": False}).encode())
    wait_until(lambda: weights(d) == {A: 1})


def test_broken_nodes_are_skipped(d, fleet, caplog):
    fleet.provider()
    broken = ["nonsense", f"tri://{B}/demo.Billing?{EU}", f"tri://{B}:x/a", f"tri://{B}:1/a?discovery.v1=AA"]
    for url in [*broken, f"empty://{B}:1/demo.Billing?{EU}"]:
        fleet.add("providers", url)
    assert categories(d) == ["providers"]
    assert caplog.text.count("skipped") == len(broken)


def test_application_level_instances(d, fleet, zk):
    assert weights(d) == weights(d, "demo.Billing") == weights(d, "billing") == {}
    fleet.provider(A)
    fleet.process(A)
    stored = fleet.process(B, storage="remote")
    fleet.process("127.0.0.3")
    fleet.process("127.0.0.4", revision="0")
    fleet.put("services/billing/spring", {"address": "127.0.0.5", "port": 80})
    fleet.put("dubbo/mapping/demo.Billing", "gone,billing")
    export = {"name": "demo.Billing", "group": "eu", "version": "1.0", "protocol": "tri"}
    fleet.put("dubbo/metadata/billing/r1", {"services": {"x": export | {"params": {"weight": "300"}}}})
    wait_until(lambda: weights(d) == {A: 1, B: 3})
    wait_until(lambda: weights(d, "demo.Billing") == {"127.0.0.3": 1})
    wait_until(lambda: weights(d, "billing").keys() == {A, B, "127.0.0.3"})
    assert d.client.get_services() == ["billing", "demo.Billing", KEY]
    fleet.rule(f"{EU}&weight=50", f"{B}:50051")
    wait_until(lambda: weights(d) == {A: 1, B: 0.5})
    zk.delete(stored)
    wait_until(lambda: weights(d) == {A: 1})


def test_a_drain_is_a_rule_that_dubbo_knows(d, fleet):
    fleet.provider()
    key = d.choose(KEY).key
    d.backend.set_drained(*key, True)
    (rule,) = fleet.urls("configurators")
    assert rule.startswith(f"override://{A}:50051/demo.Billing?") and "&disabled=true&" in rule
    wait_until(lambda: not weights(d))
    d.backend.set_drained(*key, False)
    wait_until(lambda: weights(d))
    assert not fleet.urls("configurators")


def test_a_drain_follows_an_id_to_a_new_address_and_its_owner_shows_it(d, fleet, me):
    d.registry.register(me := me.replace(instance_id="pod-1"))
    d.backend.set_drained(*me.key, True)
    d.registry.register(me := me.replace(host=B))
    assert d.registry.get_status(me) is Status.OUT_OF_SERVICE
    assert "&enabled=false&" in fleet.urls("providers")[0]
    d.backend.set_drained(*me.key, False)
    assert d.registry.get_status(me) is Status.UP
    wait_until(lambda: "enabled" not in fleet.urls("providers")[0])


def test_a_successor_replaces_its_predecessors_url_in_one_step(d, fleet, me):
    seen = []
    with Discovery(fleet.url) as old, Discovery(fleet.url) as new:
        old.registry.register(me)
        d.client.subscribe(KEY, seen.append)
        new.registry.register(me.replace(weight=2))
        assert not list(old.backend.renew([me]))
        old.close()
        assert len(fleet.urls("providers")) == 1
        wait_until(lambda: len(seen) == 2)
        assert [[instance.weight for instance in each.instances] for each in seen] == [[1], [2]]


def test_a_node_that_vanishes_comes_back(d, fleet, zk, me):
    d.registry.register(me)
    zk.delete(f"{fleet.root}/dubbo/demo.Billing/providers/{java_encode(fleet.urls('providers')[0])}")
    wait_until(lambda: fleet.urls("providers"))


def test_an_entry_that_is_not_dynamic_outlives_its_process(d, fleet, me):
    with Discovery(fleet.url) as first:
        first.registry.register(me := me.replace(dynamic=False))
    assert "&dynamic=false&" in fleet.urls("providers")[0]
    d.registry.deregister(me)
    assert not fleet.urls("providers")
