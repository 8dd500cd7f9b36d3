"""What the hooks give an app, with no server or with one in a thread."""

import contextlib
import threading
import wsgiref.util
from unittest import mock

import flask
import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.testclient import TestClient
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.serving import make_server

from discovery import ConfigurationError, Discovery, get_default
from discovery.integrations import fastapi as for_fastapi
from discovery.integrations import flask as for_flask
from discovery.integrations.wsgi import DiscoveryMiddleware
from discovery.lifecycle import hook
from tests.support import wait_until


@pytest.fixture(autouse=True)
def in_memory(monkeypatch, name):
    monkeypatch.setenv("DISCOVERY_URL", f"memory://{name}")


class OfFlask:
    enable = staticmethod(for_flask.enable_discovery)

    def make(self):
        app = flask.Flask("test")
        app.get("/name")(lambda: {"name": for_flask.current_discovery.settings.name})
        return app

    def get(self, app, path):
        response = app.test_client().get(path)
        return response.status_code, response.get_json(silent=True)

    @contextlib.contextmanager
    def serve(self, app):
        server = make_server("127.0.0.1", 0, ProxyFix(app))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield
        finally:
            server.shutdown()


class OfFastapi:
    enable = staticmethod(for_fastapi.enable_discovery)

    def make(self):
        app = FastAPI()

        @app.get("/name")
        def name(discovery: for_fastapi.DiscoveryDep):
            return {"name": discovery.settings.name}

        return app

    def get(self, app, path):
        with TestClient(app) as client:
            response = client.get(path)
        return response.status_code, response.json()

    @contextlib.contextmanager
    def serve(self, app):
        server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None))
        (thread := threading.Thread(target=server.run)).start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(params=[OfFlask, OfFastapi], ids=["flask", "fastapi"])
def framework(request):
    return request.param()


def test_the_apps_discovery_reaches_handlers_and_becomes_the_default(framework):
    discovery = framework.enable(app := framework.make(), name="orders")
    assert isinstance(discovery, Discovery)
    assert get_default() is discovery
    for _ in range(2):
        assert framework.get(app, "/name") == (200, {"name": "orders"})
    assert (discovery.closed, discovery.client.get_services()) == (False, [])


def test_it_decorates_a_factory(framework, monkeypatch):
    create = framework.enable(name="orders")(framework.make)
    assert [framework.get(create(), "/name") for _ in range(2)] == 2 * [(200, {"name": "orders"})]
    monkeypatch.setenv("DISCOVERY_NAME", "bare")
    assert framework.get(framework.enable(framework.make)(), "/name") == (200, {"name": "bare"})


def test_a_server_in_a_thread_registers_its_own_app_each_time_it_runs(framework):
    heard = []
    framework.enable(bystander := framework.make(), name="bystander")
    framework.get(bystander, "/name")
    discovery = framework.enable(
        app := framework.make(), name="orders", listeners=[heard.append], health_interval=0.05
    )
    for events in (4, 8):
        with framework.serve(app):
            wait_until(lambda: discovery.registration and len(heard) % 4 == 2)
            assert discovery.client.get_services() == ["orders"]
        wait_until(lambda count=events: len(heard) == count and discovery.registration is None)
        assert discovery.client.get_services() == []


def test_many_apps_in_one_process_cost_a_server_one_search(framework, monkeypatch):
    """As in a test suite that calls a factory for each test."""
    apps = [framework.make() for _ in range(30)]
    *others, discovery = [framework.enable(app, name="orders") for app in apps]
    monkeypatch.setattr(hook, "reached", search := mock.Mock(wraps=hook.reached))
    with framework.serve(apps[-1]):
        wait_until(lambda: discovery.registration)
    assert search.call_count == 1
    assert not any(other.registration for other in others)


def test_a_consumer_only_looks_up(framework):
    discovery = framework.enable(app := framework.make(), auto_register=False)
    with framework.serve(app):
        assert framework.get(app, "/health")[1]["discovery"]["registered"] is False
        assert discovery.client.get_services() == []


def test_the_health_route_runs_the_check_and_can_be_moved_or_dropped(framework):
    async def failing():
        raise OSError("the database is away")

    framework.enable(app := framework.make(), name="orders", health=failing, health_path="/ready")
    status, body = framework.get(app, "/ready")
    assert (status, body["status"], framework.get(app, "/health")[0]) == (503, "DOWN", 404)
    framework.enable(app := framework.make(), name="orders", health_path="")
    assert framework.get(app, "/health")[0] == 404


def test_the_users_own_health_route_wins_even_if_it_is_added_later(framework):
    framework.enable(app := framework.make(), name="orders")

    @app.get("/health")
    def health():
        return {"mine": True}

    assert framework.get(app, "/health") == (200, {"mine": True})


def test_disabled_it_installs_nothing(framework):
    app = framework.make()
    framework.enable(app, enabled=False)
    assert (framework.get(app, "/health")[0], framework.get(app, "/name")[0]) == (404, 200)
    assert not vars(app).get("wsgi_app") and not vars(app).get("user_middleware")


def test_misuse_is_named(framework):
    with pytest.raises(ConfigurationError, match="name"):
        framework.enable(framework.make())
    with pytest.raises(ConfigurationError, match="got str"):
        framework.enable("orders")
    framework.enable(app := framework.make(), name="orders")
    with pytest.raises(ConfigurationError, match="already"):
        framework.enable(app, name="orders")


def test_flask_gives_its_configuration_and_its_context():
    app = flask.Flask("test")
    app.config.update(DISCOVERY_NAME="configured", READY=True)
    app.before_request(lambda: flask.abort(401))
    discovery = for_flask.enable_discovery(app, health=lambda: flask.current_app.config["READY"])
    assert (discovery.settings.name, app.test_client().get("/health").status_code) == ("configured", 200)


@pytest.mark.parametrize(("own", "expected"), [("200 OK", b"mine"), ("404 Not Found", b'{"status":"UP"')])
def test_any_wsgi_app_is_asked_for_the_health_path_first(own, expected):
    closed, statuses, environ = [], [], {"PATH_INFO": "/health"}

    def lazy(environ, start_response):
        try:
            start_response(own, [])
            yield from (b"mi", b"ne")
        finally:
            closed.append(True)

    wsgiref.util.setup_testing_defaults(environ)
    body = DiscoveryMiddleware(lazy, name="orders")(environ, lambda status, _: statuses.append(status))
    assert b"".join(body).startswith(expected)
    assert (statuses, closed) == (["200 OK"], [True])


@pytest.mark.parametrize("enabled", [True, False])
def test_a_mounted_app_gets_the_outer_apps_discovery(enabled):
    app = FastAPI()
    app.mount("/v1", OfFastapi().make())
    for_fastapi.enable_discovery(app, name="outer", enabled=enabled)
    assert TestClient(app).get("/v1/name").json() == {"name": "outer"}


def test_a_server_off_the_main_thread_says_that_it_cannot_drain(caplog):
    framework = OfFastapi()
    framework.enable(app := framework.make(), name="orders", drain=1)
    with framework.serve(app):
        wait_until(lambda: "not on the main thread" in caplog.text)
