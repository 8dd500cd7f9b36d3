"""When an app is listed, at which port, and how it stops."""

import shlex
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from discovery.lifecycle.signals import ECHO_SECONDS
from tests.support import free_port, is_listening, wait_until
from tests.support.registries.native import Server
from tests.support.rolling import FASTAPI, GUNICORN, UVICORN

SOLE_WORKER = f"{GUNICORN} flask_app:app"
BARE = f"{UVICORN} bare_app:app"
WAITRESS = "waitress-serve --listen 127.0.0.1:{port} flask_app:app"


def script(code):
    return f"python -c {shlex.quote(code)}"


ON_PORT_ZERO = {
    "gunicorn": "gunicorn --no-control-socket -b 127.0.0.1:0 flask_app:app",
    "gunicorn.app": script(
        "import flask_app, gunicorn.app.base as base\n"
        "class Own(base.BaseApplication):\n"
        "    def load_config(self):\n"
        "        self.cfg.set('bind', '127.0.0.1:0'); self.cfg.set('control_socket_disable', True)\n"
        "    def load(self): return flask_app.app\n"
        "Own().run()"
    ),
    "uvicorn": "uvicorn --port 0 bare_app:app",
    "uvicorn-no-lifespan": "uvicorn --port 0 --lifespan off bare_app:app",
    "uvicorn.run": script("import uvicorn, bare_app; uvicorn.run(bare_app.app, port=0)"),
    "uvicorn.Server": script(
        "import asyncio, uvicorn, bare_app\n"
        "asyncio.run(uvicorn.Server(uvicorn.Config(bare_app.app, port=0)).serve())"
    ),
    "hypercorn-wsgi": "hypercorn -b 127.0.0.1:0 flask_app:app",
    "hypercorn.serve": script(
        "import asyncio, hypercorn, bare_app; from hypercorn.asyncio import serve\n"
        "asyncio.run(serve(bare_app.app, hypercorn.Config.from_mapping(bind='127.0.0.1:0')))"
    ),
    "granian": "granian --interface asgi --port 0 bare_app:app",
    "app.run": script("import flask_app; flask_app.app.run(port=0)"),
    "waitress.serve": script(
        "import waitress, flask_app; waitress.serve(flask_app.app, listen='127.0.0.1:0')"
    ),
    "wsgiref": script(
        "import flask_app, wsgiref.simple_server as s\n"
        "s.make_server('127.0.0.1', 0, lambda *call: flask_app.app(*call)).serve_forever()"
    ),
    "gevent.pywsgi": script(
        "from gevent import monkey; monkey.patch_all(); import gevent.pywsgi, flask_app\n"
        "gevent.pywsgi.WSGIServer(('127.0.0.1', 0), flask_app.app).serve_forever()"
    ),
}


@pytest.mark.parametrize("server", ON_PORT_ZERO)
def test_the_real_port_is_found_even_beside_a_metrics_port(launch, watcher, server):
    app = launch(ON_PORT_ZERO[server], APP_METRICS_PORT=free_port())
    [instance] = app.wait_for(lambda: watcher.instances)
    app.port = instance.port
    assert (instance.host, list(app.call().json())) == ("127.0.0.1", ["pid"])


@pytest.mark.parametrize(
    ("command", "env"),
    [
        (f"{GUNICORN} django_app:app", {}),
        (f"{UVICORN} django_app:app", {"APP_ASGI": 1}),
        ("python django_app.py runserver 127.0.0.1:{port}", {}),
    ],
    ids=["wsgi", "asgi", "runserver"],
)
def test_django(launch, watcher, command, env):
    app = watcher.wait_for(launch(command, **env))
    assert [each.metadata for each in watcher.instances] == [{"framework": "django"}]
    assert app.call().ok
    assert app.call("/health").json()["status"] == "UP"
    app.signal(signal.SIGTERM)
    watcher.wait_until_gone(app)


def test_an_app_is_listed_only_after_its_own_start_up_and_its_shutdown_runs(launch, watcher):
    app = watcher.wait_for(launch(FASTAPI, APP_STARTUP_SECONDS=1, APP_OWN_HANDLER=1))
    assert is_listening(app.port)
    app.signal(signal.SIGTERM)
    assert app.wait() == -signal.SIGTERM
    assert [line.split()[1] for line in app.output.splitlines() if line.startswith("app: ")] == [
        "importing",
        "started",
        "InstancePreRegisteredEvent",
        "InstanceRegisteredEvent",
        "InstancePreDeregisteredEvent",
        "InstanceDeregisteredEvent",
        "own",
        "shut",
    ]


@pytest.mark.parametrize(
    ("command", "status"),
    [("flask --app flask_app run --port {port}", 7), (SOLE_WORKER, 0)],
    ids=["flask", "gunicorn"],
)
def test_the_users_handler_runs_once_after_the_drain_and_sets_the_status(launch, watcher, command, status):
    app = watcher.wait_for(launch(command, APP_OWN_HANDLER=1))
    app.signal(signal.SIGTERM)
    assert app.wait() == status
    assert app.output.count("own handler") == 1
    assert app.output.index("InstanceDeregisteredEvent") < app.output.index("own handler")


@pytest.mark.parametrize(
    "command", [BARE, WAITRESS, f"discovery run -- {BARE}"], ids=["uvicorn", "waitress", "run"]
)
def test_a_second_signal_skips_the_drain(launch, watcher, command):
    app = watcher.wait_for(launch(command, DISCOVERY_DRAIN=600))
    app.signal(signal.SIGINT)
    watcher.wait_until_gone(app)
    health = app.call("/health")
    assert (health.status_code, health.json()["status"]) == (503, "DRAINING")
    app.signal(signal.SIGINT)
    app.wait()


def test_a_second_signal_to_a_group_skips_the_drain_and_the_masters_echo_does_not(launch, watcher):
    app = watcher.wait_for(launch(SOLE_WORKER, DISCOVERY_DRAIN=600))
    app.signal_group(signal.SIGTERM)
    watcher.wait_until_gone(app)
    time.sleep(ECHO_SECONDS)  # an echo may have merged with the first signal, and be awaited still
    assert app.call().ok
    app.signal_group(signal.SIGTERM)
    assert app.wait(15) == 0


def test_a_drain_is_cut_to_fit_gunicorns_graceful_timeout(launch, watcher):
    app = launch(f"{GUNICORN} --graceful-timeout 5 flask_app:app", DISCOVERY_DRAIN=600)
    watcher.wait_for(app).wait_for_output("will be cut to 3.5 s")
    app.signal(signal.SIGTERM)
    assert (app.wait(), "Worker exiting" in app.output) == (0, True)


def test_a_server_that_would_die_at_once_finishes_its_requests(launch, watcher):
    app = watcher.wait_for(launch(WAITRESS, DISCOVERY_DRAIN=0))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(app.call, "/?sleep=1.5")
        app.wait_for_output("app: sleeping")
        app.signal(signal.SIGTERM)
        assert slow.result().ok
    assert app.wait() == -signal.SIGTERM


@pytest.mark.parametrize("command", [SOLE_WORKER, BARE], ids=["keeper", "in-process"])
def test_callers_do_not_get_an_app_while_its_check_fails_or_hangs(
    launch, watcher, caller, name, tmp_path, command
):
    sick = tmp_path / "sick"
    sick.touch()
    app = launch(command, APP_SICK_FILE=sick, DISCOVERY_HEALTH_TIMEOUT=1)
    app.wait_for_output("the health check fails")
    assert (app.call("/health").status_code, len(caller.backend.get_instances(name))) == (503, 0)
    sick.unlink()
    for trouble in (sick, tmp_path / "sick.hang"):
        watcher.wait_for(app)
        trouble.touch()
        watcher.wait_until_gone(app)
        assert app.call("/health").json()["status"] == "DOWN"
        trouble.unlink()
    watcher.wait_for(app)
    assert app.call("/health").json() == {
        "status": "UP",
        "discovery": {"registry": "native", "registered": True, "error": None},
    }


@pytest.mark.parametrize("command", [SOLE_WORKER, BARE, WAITRESS], ids=["gunicorn", "uvicorn", "waitress"])
def test_an_app_serves_before_its_registry_starts_and_stops_while_that_is_frozen(launch, name, command):
    server = Server()
    try:
        app = launch(command, url=server.url, DISCOVERY_DRAIN="").wait_for_output("will keep trying")
        assert app.call().ok
        health = app.call("/health")
        assert (health.status_code, health.json()["discovery"]["registered"]) == (200, False)
        server.start()
        app.wait_for_output("InstanceRegisteredEvent", timeout=3)

        server.freeze()
        app.signal(signal.SIGTERM)
        started = time.monotonic()
        app.wait()
        wait_until(lambda: not app.keepers())
        assert time.monotonic() - started < 5
    finally:
        server.close()


@pytest.mark.parametrize(
    "command",
    [SOLE_WORKER, BARE, WAITRESS, "discovery run -- sleep 60"],
    ids=["gunicorn", "uvicorn", "waitress", "run"],
)
def test_fail_fast_stops_an_app_whose_registry_is_away(launch, command):
    port = free_port()
    app = launch(command, url=f"native://127.0.0.1:{port}", DISCOVERY_FAIL_FAST=1)
    assert app.wait() > 0
    assert f"127.0.0.1:{port}" in app.output


def test_fail_fast_spares_a_worker_that_starts_during_a_later_outage(launch):
    with Server() as server:
        app = launch(SOLE_WORKER, url=server.url, DISCOVERY_FAIL_FAST=1)
        app.wait_for_output("InstanceRegisteredEvent")
    app.signal(signal.SIGHUP)
    app.wait_for(lambda: app.output.count("InstanceRegisteredEvent") == 2)
    assert app.call().ok


def test_two_ports_are_never_guessed_between(launch, watcher):
    command = f"{GUNICORN} -b 127.0.0.1:{free_port()} flask_app:app"
    unsure = launch(command).wait_for_output("DISCOVERY_ADVERTISE_PORT")
    assert (unsure.call().ok, watcher.ports) == (True, set())
    unsure.close()
    watcher.wait_for(launch(command, port=unsure.port, DISCOVERY_ADVERTISE_PORT=unsure.port))


def test_an_app_on_a_unix_socket_advertises_its_proxy(launch, watcher, tmp_path):
    command = f"gunicorn --no-control-socket -b unix:{tmp_path}/s flask_app:app"
    launch(command).wait_for_output("DISCOVERY_ADVERTISE_PORT").close()
    app = launch(command, DISCOVERY_ADVERTISE_HOST="localhost", DISCOVERY_ADVERTISE_PORT=8443)
    assert [each.uri for each in app.wait_for(lambda: watcher.instances)] == ["http://localhost:8443"]
    app.signal(signal.SIGTERM)
    app.wait_for_output("InstanceDeregisteredEvent")
    assert (app.wait(), watcher.ports) == (0, set())


def test_a_server_with_tls_is_listed_as_secure(launch, watcher, tmp_path):
    import trustme

    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    app = watcher.wait_for(launch(f"{BARE} --ssl-certfile {pem} --ssl-keyfile {pem}"))
    assert [each.uri for each in watcher.instances] == [f"https://127.0.0.1:{app.port}"]


def test_on_a_read_only_registry_an_app_announces_nothing_and_still_drains(launch):
    app = launch(SOLE_WORKER, url="static://", DISCOVERY_DRAIN=2)
    app.wait_for_port(app.port)
    assert app.call().ok
    app.signal(signal.SIGTERM)
    app.wait_for(lambda: app.call("/health").json()["status"] == "DRAINING")
    assert (app.wait(), app.keepers(), "Event" in app.output) == (0, [], False)


NOT_SERVED = {
    "import": "import flask_app, fastapi_app",
    "test clients": (
        "import flask_app, fastapi_app, fastapi.testclient as t\n"
        "assert flask_app.app.test_client().get('/').status_code == 200\n"
        "with t.TestClient(fastapi_app.app) as client: client.get('/'); time.sleep(0.3)"
    ),
    "flask shell": "from flask.cli import cli; cli(['--app', 'flask_app', 'shell'], standalone_mode=False)",
    "management command": "import django_app, django.core.management as m; m.call_command('check')",
    "another app's server": (
        "import flask, flask_app, werkzeug.serving as w\n"
        "server = w.make_server('127.0.0.1', 0, flask.Flask('other'))"
    ),
}


@pytest.mark.parametrize("case", NOT_SERVED)
def test_nothing_registers_by_accident_even_with_a_port_open(launch, watcher, case):
    code = (
        "import prometheus_client, signal, threading, time\n"
        f"{NOT_SERVED[case]}\n"
        "prometheus_client.start_http_server(0, '127.0.0.1'); time.sleep(0.3)\n"
        "assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL\n"
        "assert not [each for each in threading.enumerate() if each.name.startswith('discovery')]"
    )
    app = launch(script(code))
    assert (app.wait(), watcher.arrivals, "Event" in app.output) == (0, {}, False)


def test_celerys_forked_workers_call_by_name_with_no_hook(launch, watcher):
    first = watcher.wait_for(launch(BARE))
    worker = launch(
        "celery -A celery_app worker --pool prefork -c 2 --without-mingle --without-gossip",
        C_FORCE_ROOT=1,
    )
    worker.wait_for_output(f"answered by {first.pid}")
    second = launch(BARE)
    worker.wait_for_output(f"answered by {second.pid}")
    assert f"in {worker.pid}\n" not in worker.output


@pytest.mark.parametrize(
    ("options", "header"),
    [
        ("--http-socket", "close"),
        ("--http", "close"),
        ("--http-keepalive --http", None),
        ("--http11-socket", None),
    ],
)
def test_uwsgi_says_when_it_will_close_a_connection(launch, watcher, options, header):
    app = watcher.wait_for(launch(f"uwsgi --master --module flask_app:app {options} 127.0.0.1:{{port}}"))
    assert app.call().headers.get("Connection") == header
