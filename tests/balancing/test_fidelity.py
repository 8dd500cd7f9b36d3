"""A balanced call is the plain client's call, but for its scheme, host and port."""

import pickle
import ssl
import threading
from collections import Counter
from urllib.parse import quote

import pytest
import trustme

import discovery
from discovery import DiscoveryError, NoInstancesError, Status
from tests.balancing.clients import KINDS
from tests.support import unavailable

TARGETS = ["/", "/a%2Fb/c%20d;v=1?q=a%20b%2Bc&q=%25&empty=&e=%C3%A9", "//double//slash/?", "/é?x=é#fragment"]
SECRET = {"Authorization": "Bearer t0ken"}


def redirect(host, to):
    return f"http://{host}/redirect?to={quote(to, safe='')}"


def test_calls_follow_the_weights_and_reuse_connections(fleet, client):
    light, heavy, idle = fleet.add(), fleet.add(weight=3), fleet.add(weight=0)
    replies = [client.call("GET", "http://orders/items/7") for _ in range(8)]
    assert Counter(reply.echo["port"] for reply in replies) == {light.port: 2, heavy.port: 6}
    assert all(reply.instance.port == reply.echo["port"] for reply in replies)
    assert {reply.url for reply in replies} == {"http://orders/items/7"}
    assert [len(each.connections) for each in (light, heavy, idle)] == [1, 1, 0]


def test_connections_are_reused_across_many_instances(fleet, client):
    replicas = [fleet.add() for _ in range(24 if client.reads_whole_body else 12)]
    for _ in range(2 * len(replicas)):
        client.call("GET", "http://orders/")
    assert {len(replica.connections) for replica in replicas} == {1}


def test_the_instance_sees_what_a_direct_call_sends(fleet, client):
    replica = fleet.add()
    for target in TARGETS:
        for body in (None, b"\xff\x00 body", [b"str", b"eam"]):
            options = {"body": body, "headers": {"X-Mine": "1"}}
            direct = client.call("POST", f"http://127.0.0.1:{replica.port}{target}", **options)
            assert client.call("POST", f"http://orders{target}", **options).echo == direct.echo
            assert direct.instance is None


@pytest.mark.parametrize("host", ["shop.example", "orders"])
def test_the_callers_host_header_is_kept(fleet, client, host):
    fleet.add()
    assert client.call("GET", "http://orders/", headers={"Host": host}).echo["headers"]["host"] == host


def test_credentials_in_the_url_are_sent(fleet, client):
    fleet.add()
    assert client.call("GET", "http://u:p@orders/").echo["headers"]["authorization"] == "Basic dTpw"


def test_an_ipv6_instance(fleet, client):
    try:
        replica = fleet.add(host="::1")
    except OSError:
        unavailable("this machine has no IPv6 loopback")
    assert client.call("GET", "http://orders/").echo["headers"]["host"] == f"[::1]:{replica.port}"


def test_head_and_streamed_responses(fleet, client):
    replicas = fleet.add(), fleet.add()
    assert client.call("HEAD", "http://orders/").body == b""
    drip = client.call("GET", "http://orders/drip", stream=True)
    events = client.call("GET", "http://orders/events", stream=True)
    assert drip.body() == b"first"
    for replica in replicas:
        replica.released.set()
    assert (drip.body(), events.body()) == (b"later", b"event")


def test_a_large_upload_waits_for_a_slow_reader(make_fleet, kind):
    fleet = make_fleet(connect_timeout=0.2, eject_after=0)
    replicas, client = (fleet.add(), fleet.add()), fleet.client(kind)
    for _ in range(4):
        client.call("GET", "http://orders/")
    threading.Timer(0.7, lambda: [each.released.set() for each in replicas]).start()
    assert client.call("POST", "http://orders/read-late", body=[bytes(2**20)] * 16).status == 200


def test_cookies_belong_to_the_service(fleet, client):
    first = fleet.add()
    fleet.add()
    fleet.list(first.port, "billing")
    client.call("GET", "http://orders/login")
    for _ in range(2):
        assert client.call("GET", "http://orders/").echo["headers"]["cookie"] == "session=s3cret"
    assert "cookie" not in client.call("GET", "http://billing/").echo["headers"]


@pytest.mark.parametrize("location", ["/next", "http://orders/next", "http://HOST/next"])
def test_a_redirect_within_the_service_keeps_credentials_cookies_and_body(fleet, client, location):
    fleet.add(), fleet.add()
    client.call("GET", "http://orders/login")
    reply = client.call("POST", redirect("orders", location), body=b"kept", headers=SECRET)
    assert (reply.url, reply.echo["body"]) == ("http://orders/next", "kept")
    assert reply.echo["headers"]["authorization"] == SECRET["Authorization"]
    assert reply.echo["headers"]["cookie"] == "session=s3cret"
    assert reply.echo["headers"]["host"] == reply.instance.address


def test_a_redirect_that_names_an_instance_goes_to_it(fleet, client):
    leader, _, _ = fleet.add(), fleet.add(), fleet.add()
    url = redirect("orders", f"http://127.0.0.1:{leader.port}/next")
    assert {client.call("GET", url).echo["port"] for _ in range(4)} == {leader.port}
    assert client.call("GET", url, follow=False).headers["Location"] == "http://orders/next"


def test_credentials_do_not_follow_a_redirect_elsewhere(fleet, client):
    fleet.add()
    billing, outside = fleet.add(name="billing"), fleet.serve()
    client.call("GET", "http://orders/login")
    for replica, location in (billing, "http://billing/"), (outside, f"http://127.0.0.1:{outside.port}/"):
        echo = client.call("GET", redirect("orders", location), headers=SECRET).echo
        assert echo["port"] == replica.port
        assert not echo["headers"].keys() & {"authorization", "cookie"}


@pytest.mark.parametrize("location", ["http://orders/admin", "//ORDERS/admin"])
def test_an_outside_site_cannot_redirect_into_a_service(fleet, client, location):
    orders, outside = fleet.add(), fleet.serve()
    url = redirect(f"127.0.0.1:{outside.port}", location)
    for start in url, redirect("orders", url):
        with pytest.raises(client.connection_error, match="refused a redirect") as caught:
            client.call("GET", start)
        assert isinstance(caught.value, DiscoveryError)
    assert "/admin" not in [seen["path"] for seen in orders.seen]
    assert client.call("GET", url, follow=False).status == 307
    assert client.call("GET", "http://orders/").status == 200


def test_environment_proxies_take_only_outside_calls(fleet, kind, monkeypatch):
    replica, proxy, outside = fleet.add(), fleet.serve(), fleet.serve()
    monkeypatch.setenv("HTTP_PROXY", f"http://user:secret@127.0.0.1:{proxy.port}")
    client = fleet.client(kind)
    for url in "http://orders/", redirect("orders", "/next"), redirect("orders", "http://HOST/next"):
        echo = client.call("GET", url).echo
        assert echo["port"] == replica.port
        assert "proxy-authorization" not in echo["headers"]
    assert not proxy.seen
    if "transport" not in kind:  # httpx reads no proxies once it is given a transport
        url = f"http://127.0.0.1:{outside.port}/"
        assert client.call("GET", url).echo["port"] == proxy.port
        assert client.call("GET", redirect("orders", url)).echo["port"] == proxy.port


def test_a_proxy_that_was_asked_for_is_used(make_fleet, kind, monkeypatch):
    fleet = make_fleet()
    replica, proxy = fleet.add(), fleet.serve()
    address = f"http://127.0.0.1:{proxy.port}"
    echo = fleet.client(kind, proxy=address).call("GET", "http://orders/a").echo
    assert (echo["port"], echo["path"]) == (proxy.port, f"http://127.0.0.1:{replica.port}/a")
    if "transport" not in kind:
        monkeypatch.setenv("HTTP_PROXY", address)
        trusting = make_fleet(trust_env=True)
        trusting.list(replica.port)
        assert trusting.client(kind).call("GET", "http://orders/").echo["port"] == proxy.port


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    ca, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "ca.pem"
    ca.cert_pem.write_to_path(path)

    def context(name):
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ca.issue_cert(name).configure_cert(server)
        return server

    return str(path), context


def test_secure_instances_are_verified(make_fleet, kind, authority):
    ca, context = authority
    fleet = make_fleet(services={"named": {"tls_name": "orders.internal"}}, connect_timeout=10)
    fleet.add(name="by-address", tls=context("127.0.0.1"), secure=True)
    fleet.add(name="named", tls=context("orders.internal"), secure=True)
    impostor = fleet.add(name="unnamed", tls=context("orders.internal"), secure=True)
    plain = fleet.add(name="plain")
    client = fleet.client(kind, ca=ca)
    for url in "http://by-address/", "https://named/", redirect("named", "https://HOST/next"):
        assert client.call("POST", url).status == 200
    for url in "http://unnamed/", "https://plain/":
        with pytest.raises(client.connection_error):
            client.call("GET", url, timeout=2)
    assert not impostor.seen and not plain.seen


def test_names_with_capitals_underscores_and_dots(make_fleet, kind):
    fleet = make_fleet(balanced_hosts=["*.svc"])
    names = "Order_Service", "_private", "v1.orders.svc"
    ports = [fleet.add(name=name).port for name in names]
    client = fleet.client(kind)
    assert [client.call("GET", f"http://{name}/").echo["port"] for name in names] == ports


def test_errors_are_the_librarys_and_ours(fleet, client):
    fleet.discovery.registry.set_status(fleet.add().registration, Status.OUT_OF_SERVICE)
    for host, message in ("orders", "1 OUT_OF_SERVICE"), ("ordres", "unknown service 'ordres'"):
        with pytest.raises(client.connection_error, match=message) as caught:
            client.call("GET", f"http://{host}/")
        assert isinstance(caught.value, NoInstancesError)
        assert type(pickle.loads(pickle.dumps(caught.value))) is type(caught.value)


def test_a_key_and_a_hint_come_from_the_request(make_fleet, kind):
    fleet = make_fleet(strategy="consistent_hash", key_cookie="user")
    canary, _, _ = fleet.add(metadata={"version": "v2", "hint": "blue"}), fleet.add(), fleet.add()
    client = fleet.client(kind)
    for user in map(str, range(6)):
        expected = fleet.discovery.choose("orders", key=user)
        for headers in {"x-discovery-key": user}, {"Cookie": f"a=b; user={user}"}:
            assert client.call("GET", "http://orders/", headers=headers).instance == expected
    for hint in ("version=v2", "blue") * 3:
        assert (
            client.call("GET", "http://orders/", headers={"X-Discovery-Hint": hint}).echo["port"]
            == canary.port
        )


def test_the_default_discovery_is_looked_up_for_each_request(make_fleet, kind):
    client = KINDS[kind](kind, None)
    for fleet in make_fleet(), make_fleet():
        discovery.set_default(fleet.discovery)
        assert fleet.add().port == client.call("GET", "http://orders/").echo["port"]
    client.close()


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({"enabled": False}, "http://orders/"),
        ({"plain_hosts": "orders"}, "http://orders/"),
        ({}, "http://orders:9000/"),
    ],
)
def test_other_urls_pass_through(make_fleet, kind, settings, url):
    fleet = make_fleet(**settings)
    fleet.add()
    proxy = fleet.serve()  # which shows the URL without a DNS query
    client = fleet.client(kind, proxy=f"http://127.0.0.1:{proxy.port}")
    assert client.call("GET", url).echo["path"] == url
