"""The table in docs/deploying.md: a rolling restart loses no POST, with the caller's retries off."""

import signal
import time

import pytest

from tests.support.rolling import FASTAPI, FLASK, GUNICORN, UVICORN, rolling_restart, terminate

RUN = "discovery run --"
TERMINATED = -signal.SIGTERM
UWSGI = "uwsgi --master --die-on-term --disable-logging --processes 2 --module flask_app:app"

SERVERS = {
    "gunicorn-sync": (FLASK, 0),
    "gunicorn-preload": (f"{GUNICORN} -w 2 --preload flask_app:app", 0),
    "gunicorn-gthread": (f"{GUNICORN} --threads 4 flask_app:app", 0),
    "gunicorn-gevent": (f"{GUNICORN} -k gevent flask_app:app", 0),
    "gunicorn-gevent-preload": (f"{GUNICORN} -k gevent --preload flask_app:app", 0),
    "gunicorn-uvicorn": (f"{GUNICORN} -k uvicorn_worker.UvicornWorker -w 2 --preload fastapi_app:app", 0),
    "gunicorn-asgi": (f"{GUNICORN} -k asgi bare_app:app", 0),
    "gunicorn-reuse-port": (f"{GUNICORN} -w 2 --preload --reuse-port flask_app:app", 0),
    "uvicorn": (FASTAPI, TERMINATED),
    "uvicorn-workers": (f"{UVICORN} --workers 2 bare_app:app", 0),
    "uvicorn-reload": (f"{RUN} {UVICORN} --reload bare_app:app", 0),
    "hypercorn": (f"{RUN} hypercorn -b 127.0.0.1:{{port}} bare_app:app", 0),
    "hypercorn-one-process": ("hypercorn --workers 0 -b 127.0.0.1:{port} bare_app:app", 0),
    "granian-asgi": ("granian --interface asgi --workers 2 --port {port} bare_app:app", 0),
    "granian-wsgi": ("granian --interface wsgi --port {port} flask_app:app", 0),
    "waitress": ("waitress-serve --listen 127.0.0.1:{port} flask_app:app", TERMINATED),
    "uwsgi": (f"{RUN} {UWSGI} --http-socket 127.0.0.1:{{port}}", 0),
    "flask-run": ("flask --app flask_app run --port {port}", TERMINATED),
    "flask-run-reload": (f"{RUN} flask --app flask_app run --reload --port {{port}}", 0),
    "fastapi-dev": (f"{RUN} fastapi dev --port {{port}} fastapi_app.py", 0),
}


def stop_and_see_it_drain(watcher, send):
    def stop(app):
        send(app)
        watcher.wait_until_gone(app)
        # So quick a caller as this one would lose little even to a server that closed at once.
        time.sleep(0.2)
        assert app.call().ok

    return stop


@pytest.mark.parametrize("server", SERVERS)
def test_a_rolling_restart_loses_nothing(registry, watcher, name, server):
    command, status = SERVERS[server]
    stop = stop_and_see_it_drain(watcher, terminate)
    outcome = rolling_restart(registry.url, command, name=name, replicas=1, stop=stop)
    assert (outcome.failures, outcome.flaps, outcome.exit_statuses) == ([], 0, [status])


@pytest.mark.parametrize(
    ("server", "number"),
    [
        ("gunicorn-preload", signal.SIGTERM),
        ("gunicorn-preload", signal.SIGINT),
        ("gunicorn-reuse-port", signal.SIGTERM),
        ("uvicorn-workers", signal.SIGINT),
        ("hypercorn", signal.SIGTERM),
    ],
)
def test_a_signal_to_the_whole_group_drains_too(registry, watcher, name, server, number):
    outcome = rolling_restart(
        registry.url,
        SERVERS[server][0],
        name=name,
        replicas=1,
        stop=stop_and_see_it_drain(watcher, lambda app: app.signal_group(number)),
    )
    assert (outcome.failures, outcome.flaps, outcome.exit_statuses) == ([], 0, [0])


def test_a_killed_replica_costs_an_idempotent_caller_nothing(registry, name):
    outcome = rolling_restart(
        registry.url,
        f"{GUNICORN} flask_app:app",
        name=name,
        replicas=1,
        retries=None,
        method="GET",
        stop=lambda app: app.signal_group(signal.SIGKILL),
    )
    assert (outcome.failures, outcome.flaps) == ([], 0)
