"""Tokens and TLS at the Nacos door."""

import pytest
import trustme

from discovery import AuthError, Discovery, RegistryUnavailableError
from discovery.backends.nacos import NacosConfig
from tests.server import nacos_support
from tests.support import wait_until
from tests.support.registries.nacos import Door, call_http

raw = nacos_support.raw


ROLES = ("read", "register", "admin")


@pytest.fixture(scope="module")
def guarded():
    with Door(env={f"DISCOVERY_SERVER_{role.upper()}_TOKEN": f"{role}-secret" for role in ROLES}) as door:
        yield door


def as_admin(door, method, path, **options):
    reply = call_http(door.port, method, path, headers={"Authorization": "Bearer admin-secret"}, **options)
    reply.raise_for_status()
    return reply.json()


@pytest.mark.parametrize("role", [None, "wrong", *ROLES])
def test_each_role_may_do_only_its_share(guarded, raw, name, role):
    token = role and f"{role}-secret"
    client, owner = raw(guarded.nacos_port, token=token), raw(guarded.nacos_port, token="admin-secret")
    owner.register(name, 8001)
    instance = {"ip": "127.0.0.1", "port": 8002}
    about = {"serviceName": name, **instance}

    def grpc_allows(kind, **body):
        return client.ask(kind, serviceName=name, **{"dataId": name, **body})["errorCode"] != 403

    def http_allows(route, **params):
        status = guarded.call(
            *route.split(), accessToken=token, **{**about, "dataId": name, **params}
        ).status_code
        assert status in (200, 403, 404)
        return status != 403

    outcomes = {
        "read": [
            grpc_allows("ServiceQueryRequest"),
            grpc_allows("ServiceListRequest"),
            grpc_allows("SubscribeServiceRequest", subscribe=True),
            grpc_allows("ConfigQueryRequest"),
            grpc_allows("ConfigBatchListenRequest", configListenContexts=[{"dataId": name}]),
            *map(http_allows, ["GET /v1/ns/instance/list", "GET /v1/ns/instance", "GET /v1/ns/service/list"]),
            http_allows("GET /v1/cs/configs"),
            guarded.call("POST", "/v1/auth/users/login", data={"username": "any", "password": token}).ok,
        ],
        "register": [
            grpc_allows("InstanceRequest", type="registerInstance", instance=instance),
            grpc_allows("InstanceRequest", type="deregisterInstance", instance=instance),
            grpc_allows("BatchInstanceRequest", type="batchRegisterInstance", instances=[]),
            grpc_allows("PersistentInstanceRequest", type="deregisterInstance", instance=instance),
            grpc_allows("ConfigPublishRequest", group="mapping", content="app"),
            *map(http_allows, ["POST /v1/ns/instance", "PUT /v1/ns/instance/beat", "DELETE /v1/ns/instance"]),
        ],
        "admin": [
            grpc_allows("ConfigPublishRequest", content="x"),
            grpc_allows("ConfigRemoveRequest"),
            http_allows("POST /v1/cs/configs", content="x"),
            http_allows("DELETE /v1/cs/configs"),
            http_allows("PUT /v1/ns/instance", port=8001, enabled="false"),
        ],
    }
    allowed = ROLES[: ROLES.index(role) + 1] if role in ROLES else ()
    assert outcomes == {needed: [needed in allowed] * len(each) for needed, each in outcomes.items()}


def test_a_limited_token_and_its_revocation(guarded, me, name):
    grant = {"name": name, "role": "register", "namespaces": ["public"], "services": [f"{name}*"]}
    login = {"username": "app", "password": as_admin(guarded, "POST", "/v1/tokens", json=grant)["token"]}
    with Discovery(guarded.url, **login) as app, Discovery(guarded.url, token="admin-secret") as admin:
        admin.registry.register(other := me.replace(service_id="other"))
        app.registry.register(me)
        assert app.client.get_services() == [name]
        with (
            NacosConfig(guarded.url, **login) as config,
            Discovery(guarded.url, namespace="b", **login) as away,
        ):
            assert config.get(f"{name}.yaml") is None
            for refused in (
                lambda: app.registry.register(other),
                lambda: app.client.get_instances("other"),
                lambda: away.registry.register(me),
                lambda: config.get("other.yaml"),
                lambda: config.listen("other.yaml", print),
            ):
                with pytest.raises(AuthError):
                    refused()
        as_admin(guarded, "DELETE", f"/v1/tokens/{name}")
        wait_until(lambda: not admin.client.get_instances(name))


def test_a_namespace_with_only_entries_is_listed_for_those_who_may_read_them(guarded, name):
    entry = {"tenant": name, "dataId": "orders.yaml", "content": "x", "accessToken": "admin-secret"}
    assert guarded.call("POST", "/v1/cs/configs", data=entry).ok
    for service, listed in [("orders*", True), ("stock*", False)]:
        grant = {"name": f"{name}-{listed}", "role": "read", "services": [service]}
        login = {"Authorization": "Bearer " + as_admin(guarded, "POST", "/v1/tokens", json=grant)["token"]}
        summary = call_http(guarded.port, "GET", "/v1/summary", headers=login).json()
        assert (name in summary["namespaces"]) == listed


def test_tls_on_both_ports(tmp_path, me):
    authority, stranger = trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    stranger.cert_pem.write_to_path(other_ca := str(tmp_path / "other.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := str(tmp_path / "own.pem")
    )
    with Door("--tls-cert", pem, "--tls-client-ca", ca) as door:
        with Discovery(door.url, ca_file=ca, cert_file=pem, username="a", password="b", timeout=20) as client:
            client.registry.register_all(me.replace(port=port) for port in range(1, 1001))
            assert len(client.client.get_instances(me.service_id)) == 1000
        for settings in ({}, {"ca_file": ca}, {"ca_file": other_ca, "cert_file": pem}):
            with Discovery(door.url, **settings) as client, pytest.raises(RegistryUnavailableError):
                client.client.get_services()
