"""A real agent with ACLs on, and a TLS port that wants a client certificate."""

import uuid

import pytest
import trustme

from discovery import (
    AuthError,
    ConfigurationError,
    Discovery,
    RegistryUnavailableError,
    Status,
    ValidationError,
)
from tests.support import free_port, wait_until
from tests.support.registries.consul import Server

ROOT = str(uuid.uuid4())
SERVICES = 'service_prefix "" { policy = "write" } node_prefix "" { policy = "read" }'
DRAINS = 'key_prefix "discovery/" { policy = "write" }'


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1", "server.dc1.consul")
    parts = {
        "ca_file": authority.cert_pem,
        "cert_file": certificate.cert_chain_pems[0],
        "key_file": certificate.private_key_pem,
    }
    for name, pem in parts.items():
        pem.write_to_path(folder / name)
    return {name: str(folder / name) for name in parts}


@pytest.fixture(scope="module")
def consul(files):
    acl = {"enabled": True, "default_policy": "deny", "tokens": {"master": ROOT, "agent": ROOT}}
    with Server(
        acl=acl, primary_datacenter="dc1", verify_incoming_https=True, ports={"https": free_port()}, **files
    ) as server:
        wait_until(lambda: server.api("GET", "acl/tokens").ok)
        server.tls_host = f"127.0.0.1:{server.config['ports']['https']}"
        yield server


def issue_token(consul, rules):
    policy = consul.api("PUT", "acl/policy", json={"Name": uuid.uuid4().hex, "Rules": rules}).json()
    return consul.api("PUT", "acl/token", json={"Policies": [{"ID": policy["ID"]}]}).json()


def round_trip(discovery, me):
    with discovery:
        discovery.registry.register(me)
        assert discovery.client.get_instances(me.service_id) == (me.to_instance(),)


def test_the_documented_rules_are_enough(consul, me):
    with Discovery(consul.url, token=issue_token(consul, SERVICES + DRAINS)["SecretID"]) as discovery:
        discovery.registry.register(me)
        discovery.backend.set_drained(*me.key, True)
        discovery.registry.deregister(me)
        discovery.registry.register(me)
        assert discovery.registry.get_status(me) is Status.OUT_OF_SERVICE
        discovery.backend.set_drained(*me.key, False)
        assert discovery.registry.get_status(me) is Status.UP
    assert not consul.api("GET", f"health/service/{me.service_id}").json()


@pytest.mark.parametrize("token", [None, str(uuid.uuid4())], ids=["none", "unknown"])
def test_a_refusal_is_named_and_is_no_empty_list(consul, me, token):
    with Discovery(consul.url, token=token) as discovery:
        for call in (
            lambda: discovery.registry.register(me),
            lambda: discovery.client.get_instances(me.service_id),
            discovery.client.get_services,
        ):
            with pytest.raises(AuthError) as refusal:
                call()
            assert str(token) not in str(refusal.value)


def test_a_token_that_cannot_be_a_header_is_not_quoted(consul):
    with Discovery(consul.url, token="sec\nret") as discovery, pytest.raises(ValidationError) as refusal:
        discovery.client.get_services()
    assert "sec" not in str(refusal.value)


@pytest.mark.parametrize(
    "operator_rules", [SERVICES, SERVICES + DRAINS], ids=["neither", "only the operator"]
)
def test_without_kv_a_drain_holds_until_a_restart_and_says_so(consul, me, caplog, operator_rules):
    with (
        Discovery(consul.url, token=issue_token(consul, SERVICES)["SecretID"]) as app,
        Discovery(consul.url, token=issue_token(consul, operator_rules)["SecretID"]) as operator,
    ):
        app.registry.register(me)
        assert "will not outlive a restart" in caplog.text
        operator.backend.set_drained(*me.key, True)
        app.registry.set_status(me, Status.UP)
        assert not app.backend.renew([me])
        assert app.registry.get_status(me) is Status.OUT_OF_SERVICE
        operator.backend.set_drained(*me.key, False)
        assert app.registry.get_status(me) is Status.UP


def test_a_token_file_may_be_replaced(consul, me, tmp_path, monkeypatch):
    old, new = issue_token(consul, SERVICES + DRAINS), issue_token(consul, SERVICES + DRAINS)
    file = tmp_path / "token"
    monkeypatch.setenv("CONSUL_HTTP_TOKEN_FILE", str(file))
    with pytest.raises(ConfigurationError, match="CONSUL_HTTP_TOKEN_FILE"):
        Discovery(consul.url)
    file.write_text(f"\ufeff{old['SecretID']}\r\n")
    with Discovery(consul.url) as discovery:
        discovery.registry.register(me)
        file.write_text(new["SecretID"])
        consul.api("DELETE", f"acl/token/{old['AccessorID']}").raise_for_status()
        discovery.registry.set_status(me, Status.OUT_OF_SERVICE)
        assert discovery.registry.get_status(me) is Status.OUT_OF_SERVICE
    assert not consul.api("GET", f"health/service/{me.service_id}").json()


def test_tls_with_a_client_certificate(consul, files, me):
    url = f"consul+tls://{consul.tls_host}"
    round_trip(Discovery(url, token=ROOT, **files), me)
    for settings, cause in (
        ({}, "CERTIFICATE_VERIFY_FAILED"),
        ({"ca_file": files["ca_file"]}, "cannot reach"),
    ):
        with (
            Discovery(url, token=ROOT, **settings) as refused,
            pytest.raises(RegistryUnavailableError, match=cause),
        ):
            refused.client.get_services()


def test_consuls_own_variables(consul, files, me, monkeypatch):
    for name, value in {
        "CONSUL_HTTP_ADDR": f"https://{consul.tls_host.replace('127.0.0.1', 'localhost')}",
        "CONSUL_HTTP_TOKEN": ROOT,
        "CONSUL_CACERT": files["ca_file"],
        "CONSUL_CLIENT_CERT": files["cert_file"],
        "CONSUL_CLIENT_KEY": files["key_file"],
        "CONSUL_TLS_SERVER_NAME": "server.dc1.consul",
    }.items():
        monkeypatch.setenv(name, value)
    round_trip(Discovery("consul://"), me)
    monkeypatch.delenv("CONSUL_CACERT")
    monkeypatch.delenv("CONSUL_TLS_SERVER_NAME")
    monkeypatch.setenv("CONSUL_HTTP_SSL_VERIFY", "false")
    with pytest.warns(match="Unverified"):
        round_trip(Discovery("consul://"), me)
    monkeypatch.setenv("CONSUL_HTTP_TOKEN", "outranked")
    round_trip(Discovery(f"{consul.url}?token={ROOT}"), me)
