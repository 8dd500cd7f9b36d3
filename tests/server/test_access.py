import hashlib
import logging
import stat

import pytest
import trustme
from websockets.exceptions import ConnectionClosed, InvalidStatus

from discovery import AuthError, ConfigurationError, Registration, RegistryUnavailableError
from discovery.server.doors.rest import ROUTES
from discovery.server.tokens import configured_tokens
from tests.server.support import Http, Socket, path, record, sdk
from tests.support import wait_until
from tests.support.registries.native import Server

ROLES = ("read", "register", "admin")
TOKENS = {role: f"the-{role}-secret" for role in (*ROLES, "team")}
TOKENS_FILE = f"""\ufeff\r
[team]\r
role = "admin"\r
sha256 = "{hashlib.sha256(TOKENS["team"].encode()).hexdigest()}"\r
\r
namespaces = ["public"]\r
services = ["team-*"]\r
"""
BODIES = {
    "instances": {"host": "127.0.0.1", "port": 1},
    "weight": {"weight": 1},
    "metadata": {"metadata": {}},
    "approval": {"approved": True},
    "strategy": {"strategy": None},
    "splits": {"key": "a", "value": "b", "percent": 1},
    "tokens": {"name": "made", "role": "read"},
    "import": {"version": 1, "rows": []},
}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    (folder / "tokens.toml").write_bytes(TOKENS_FILE.encode())
    (folder / "admin").write_bytes(f"\ufeff{TOKENS['admin']}\r\n".encode())
    env = {
        "DISCOVERY_SERVER_READ_TOKEN": TOKENS["read"],
        "DISCOVERY_SERVER_REGISTER_TOKEN": TOKENS["register"],
        "DISCOVERY_SERVER_ADMIN_TOKEN_FILE": folder / "admin",
    }
    with Server("--tokens-file", folder / "tokens.toml", env=env) as server:
        yield server
        assert "-secret" not in server.process.output


def role_for(route):
    if route.endpoint.__module__.endswith("admin"):
        return "admin"
    return "read" if route.method == "GET" else "register"


def status_of(server, token, route, name="orders", **query):
    target = route.path.format(name=name, id="1")
    body = BODIES.get(target.rpartition("/")[2]) if route.method != "GET" else None
    return Http(server, token).send(route.method, target, body, params=query).status_code


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.endpoint.__name__)
def test_each_role_at_each_rest_route(guarded, route):
    assert status_of(guarded, None, route) == status_of(guarded, "wrong", route) == 401
    for role in ROLES:
        allowed = ROLES.index(role) >= ROLES.index(role_for(route))
        assert status_of(guarded, TOKENS[role], route) in ((200, 404) if allowed else (403,))
    if route.path.startswith("/v1/services/"):
        assert status_of(guarded, TOKENS["team"], route, "team-a") in (200, 404)
        assert status_of(guarded, TOKENS["team"], route, "team-a", namespace="other") == 403
    if route.path.startswith("/v1/services/") or role_for(route) == "admin":
        assert status_of(guarded, TOKENS["team"], route) == 403


@pytest.mark.parametrize("role", TOKENS)
def test_each_role_at_each_websocket_request(guarded, name, role):
    requests = [
        ("read", "query", {"service": name}),
        ("read", "subscribe", {"service": name}),
        ("register", "publish", {"instances": [record("team-a"), record(name)]}),
        ("register", "persist", {"instances": [{"instance": record(name)}]}),
        ("admin", "drain", {"service": name, "instance_id": "8001"}),
        ("register", "cancel", {"instances": [[name, "8001"]]}),
        ("register", "forget", {"instances": [[name, "8001"]]}),
    ]
    with Socket(guarded, TOKENS[role]) as client:
        for needed, op, fields in requests:
            allowed = role in ROLES and ROLES.index(role) >= ROLES.index(needed)
            assert client.ask(op, **fields).get("error", {}).get("code") == (None if allowed else "forbidden")


def test_a_limited_token_learns_of_no_other_service(guarded, name):
    with Socket(guarded, TOKENS["admin"]) as admin, Socket(guarded, TOKENS["team"]) as team:
        team.do("subscribe", service="*")
        admin.do("publish", instances=[record(name), record("team-seen")])
        admin.do("drain", service=name, instance_id="8001")
        admin.do("subscribe", service=name)
        seen = [team.do("list"), team.pushes]
        for route in ROUTES:
            if route.method == "GET" and "{" not in route.path:
                seen.append(Http(guarded, TOKENS["team"]).send("GET", route.path).text)
        seen.append(Http(guarded, TOKENS["team"]).send("GET", "/metrics").text)
        assert "team-seen" in str(team.pushes)
        assert name not in str(seen)


def test_the_sdk_names_a_refused_token_and_logs_none(guarded, name, caplog):
    caplog.set_level(logging.DEBUG)
    for token in (None, "wrong-secret"):
        with sdk(guarded, token=token) as app, pytest.raises(AuthError, match="token"):
            app.client.get_instances(name)
    with sdk(guarded, token=TOKENS["read"]) as app, pytest.raises(AuthError, match="role register"):
        app.registry.register(Registration(service_id=name, host="127.0.0.1", port=1))
    assert "-secret" not in caplog.text


def test_a_revoked_token_stops_at_once_and_was_stored_hashed(guarded, name):
    admin = Http(guarded, TOKENS["admin"])
    token = admin("POST", "/v1/tokens", {"name": name, "role": "read"})["token"]
    assert token.encode() not in (guarded.folder / "registry.db").read_bytes()
    assert token not in admin.send("GET", "/v1/export").text
    with Socket(guarded, token) as client:
        assert Http(guarded, token)("GET", path(name) + "/instances") == []
        admin("DELETE", f"/v1/tokens/{name}")
        with pytest.raises(ConnectionClosed):
            client.next()
    assert Http(guarded, token).send("GET", path(name) + "/instances").status_code == 401


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example"},
        {"Host": "localhost.rebound.example", "Origin": "http://localhost.rebound.example"},
    ],
    ids=str,
)
def test_a_foreign_page_can_neither_read_nor_write(http, name, headers):
    handshake = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
    }
    assert (
        http.send("GET", "/v1/connect", headers=handshake | {"Origin": http.base}, stream=True).status_code
        == 101
    )
    assert http.send("GET", "/v1/connect", headers=handshake | headers).status_code == 403
    for method, body in [("GET", None), ("POST", record(name))]:
        assert http.send(method, path(name) + "/instances", body, headers).status_code == 403
    assert not http.statuses(name)
    assert http.send("GET", "/healthz", headers=headers).ok


def test_a_token_works_under_any_host_but_not_from_a_foreign_page(guarded):
    http = Http(guarded, TOKENS["read"])
    assert http.send("GET", "/v1/services", headers={"Host": "registry.example"}).ok
    assert http.send("GET", "/v1/services", headers={"Origin": "http://elsewhere.example"}).status_code == 403


def test_a_bind_that_is_not_known_as_loopback_gets_an_admin_token():
    # A short form of 127.0.0.1 that only the resolver knows, so the test exposes nothing.
    with Server("--host", "127.1", env={"DISCOVERY_SERVER_READ_TOKEN": TOKENS["read"]}) as server:
        file = server.folder / "admin-token"
        token = file.read_text().strip()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert token not in server.process.output
        file.unlink()
        server.kill()
        server.start()
        assert not file.exists()
        assert Http(server)("GET", "/healthz") == {"status": "ok"}
        with pytest.raises(InvalidStatus, match="401"):
            Socket(server)
        assert "last admin" in Http(server, token).send("DELETE", "/v1/tokens/admin").text


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "no token"),
        (b'[a]\nrole = "root"\ntoken = "long-enough"', "role"),
        (b'[a]\nrole = "read"\ntoken = "short"', "8 or more"),
        (b'[a]\nrole = "read"', "token or sha256"),
        (b'[a]\nrole = "read"\nsha256 = "' + b"0" * 64 + b'  -"', "64 hexadecimal"),
        (b'[a]\nrole = "read"\ntoken = "long-enough"\nservice = ["x"]', "service"),
        ("[a]".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_tokens_file_is_explained(tmp_path, content, named):
    (tmp_path / "tokens.toml").write_bytes(content)
    with pytest.raises(ConfigurationError, match=named):
        configured_tokens({}, tmp_path / "tokens.toml")


def test_tls_with_client_certificates(tmp_path, name):
    authority, ca, ours, theirs = trustme.CA(), tmp_path / "ca", tmp_path / "server", tmp_path / "client"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(ours)
    authority.issue_cert("app.example").private_key_and_cert_chain_pem.write_to_path(theirs)
    with Server("--tls-cert", ours, "--tls-client-ca", ca) as server:
        for settings in ({}, {"ca_file": ca}, {"cert_file": theirs}):
            with sdk(server, **settings) as app, pytest.raises(RegistryUnavailableError):
                app.client.get_services()
        with sdk(server, ca_file=ca, cert_file=theirs, timeout=20) as watcher:
            assert not watcher.client.get_instances(name)
            with sdk(server, ca_file=ca, cert_file=theirs, timeout=20) as app:
                app.registry.register_all(
                    Registration(service_id=name, host="127.0.0.1", port=port, metadata={"pad": "x" * 5000})
                    for port in range(1, 1001)
                )
                wait_until(lambda: len(watcher.client.get_instances(name)) == 1000)
            wait_until(lambda: not watcher.client.get_instances(name))
        assert "Traceback" not in server.process.output
