"""One entry, with no flap, whatever happens to the workers behind it."""

import os
import shutil
import signal
import tempfile
import time

import psutil
import pytest

from discovery import Status
from discovery.lifecycle.keeper import wire
from discovery.lifecycle.keeper.core import VERDICT_SECONDS
from tests.support import wait_until
from tests.support.rolling import APPS, GUNICORN, UVICORN, Traffic

SOLE_WORKER = f"{GUNICORN} flask_app:app"
UWSGI = "uwsgi --master --die-on-term --disable-logging --module flask_app:app"


def pid(app):
    return app.call().json()["pid"]


def wait_for_registered(app, workers):
    app.wait_for(lambda: app.output.count("app: InstanceRegisteredEvent") >= workers, what="workers to join")


def wait_for_exit(pids):
    def gone(each):
        try:
            return psutil.Process(each).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, pids)), 60, "the old workers to end")


def registered_workers(app):
    return [
        int(line.split()[-1]) for line in app.output.splitlines() if "app: InstanceRegisteredEvent" in line
    ]


@pytest.mark.parametrize("options", ["", "--preload"])
def test_recycling_the_only_worker_loses_nothing(launch, watcher, caller, name, options):
    app = watcher.wait_for(launch(f"{GUNICORN} --max-requests 10 {options} flask_app:app"))
    with Traffic(caller, name) as traffic:
        wait_until(lambda: len(traffic.answers) >= 4, 60)
    assert (traffic.failures, watcher.departures, len(watcher.instances)) == ([], {}, 1)
    assert len(app.keepers()) == 1


@pytest.mark.parametrize(
    ("command", "workers"),
    [
        (f"{GUNICORN} -w 2 --preload flask_app:app", 2),
        (SOLE_WORKER, 1),
        (f"{GUNICORN} --reuse-port flask_app:app", 1),
        (f"{UVICORN} --workers 2 bare_app:app", 2),
        ("hypercorn -b 127.0.0.1:{port} bare_app:app", 1),
        ("granian --interface asgi --respawn-interval 2 --port {port} bare_app:app", 1),
        (f"{UWSGI} --http-socket 127.0.0.1:{{port}}", 1),
    ],
    ids=["gunicorn-preload", "gunicorn", "reuse-port", "uvicorn", "hypercorn", "granian", "uwsgi"],
)
def test_hup_replaces_the_workers_with_no_flap(launch, watcher, command, workers):
    app = watcher.wait_for(launch(command))
    wait_for_registered(app, workers)
    old = registered_workers(app)
    app.signal(signal.SIGHUP)
    wait_for_registered(app, 2 * workers)
    wait_for_exit(old)
    assert pid(app) not in old
    assert (watcher.departures, len(watcher.instances)) == ({}, 1)


def test_a_health_check_that_coincides_with_hup_causes_no_flap(launch, watcher):
    app = watcher.wait_for(launch(SOLE_WORKER, DISCOVERY_HEALTH_INTERVAL=0.01, APP_SLOW_DRAIN_START=0.1))
    old = pid(app)
    app.signal(signal.SIGHUP)
    wait_for_registered(app, 2)
    wait_for_exit([old])
    assert (watcher.departures, len(watcher.instances)) == ({}, 1)


def test_hup_loses_no_call(launch, watcher, caller, name):
    app = watcher.wait_for(launch(SOLE_WORKER))
    with Traffic(caller, name) as traffic:
        old = pid(app)
        app.signal(signal.SIGHUP)
        wait_for_exit([old])
        traffic.wait_for_more()
    assert (traffic.failures, len(traffic.answers)) == ([], 2)


@pytest.mark.parametrize(
    "command",
    [f"{UVICORN} --reload bare_app:app", "flask --app flask_app run --reload --port {port}"],
    ids=["uvicorn", "flask"],
)
def test_a_reload_causes_no_flap(launch, watcher, tmp_path, command):
    folder = shutil.copytree(APPS, tmp_path / "apps", ignore=shutil.ignore_patterns("__pycache__"))
    app = watcher.wait_for(launch(command, cwd=folder))
    old = pid(app)

    def edit_until_it_reloads():
        if psutil.pid_exists(old) and "eloading" not in app.output:
            with open(folder / "options.py", "a") as file:
                file.write("\n")
            with pytest.raises(psutil.TimeoutExpired):
                psutil.Process(app.pid).wait(0.3)
        return len(registered_workers(app)) > 1

    app.wait_for(edit_until_it_reloads)
    assert watcher.departures == {}
    app.signal(signal.SIGTERM)
    watcher.wait_until_gone(app)
    wait_until(lambda: not app.keepers())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_owners_status_and_the_entry_outlive_the_only_worker(launch, watcher, caller, name, number):
    app = watcher.wait_for(launch(SOLE_WORKER))
    os.kill(pid(app), number)
    wait_for_registered(app, 2)
    assert watcher.departures == {}

    setter = app.call("/status/OUT_OF_SERVICE", "POST").json()["pid"]
    watcher.wait_until_gone(app)
    os.kill(setter, number)
    wait_for_registered(app, 3)
    assert [each.status for each in caller.backend.get_instances(name)] == [Status.OUT_OF_SERVICE]
    assert app.call("/status/UP", "POST").ok
    watcher.wait_for(app)
    assert watcher.arrivals == {app.port: 2}


@pytest.mark.parametrize(
    "command", [SOLE_WORKER, f"{UVICORN} --workers 2 bare_app:app"], ids=["gunicorn", "uvicorn"]
)
def test_killing_the_master_delists_the_app_and_leaves_no_keeper(launch, watcher, command):
    app = watcher.wait_for(launch(command))
    [keeper] = app.keepers()
    assert os.getpgid(keeper.pid) == app.pid
    app.signal(signal.SIGKILL)
    watcher.wait_until_gone(app)
    wait_until(lambda: not app.keepers())
    assert watcher.flaps == 0


def test_a_killed_keeper_is_replaced_and_the_owners_status_stands(launch, watcher, caller, name):
    app = watcher.wait_for(launch(SOLE_WORKER))
    assert app.call("/status/OUT_OF_SERVICE", "POST").ok
    [keeper] = app.keepers()
    keeper.kill()
    wait_until(lambda: app.keepers() not in ([], [keeper]))
    wait_until(lambda: app.call("/health").json()["discovery"]["registered"])
    [instance] = wait_until(lambda: caller.backend.get_instances(name))
    assert (instance.status, watcher.arrivals) == (Status.OUT_OF_SERVICE, {app.port: 1})
    assert app.call("/status/UP", "POST").ok
    watcher.wait_for(app)


def test_a_second_master_on_the_same_port_takes_the_entry_over(launch, watcher):
    command = f"{GUNICORN} --reuse-port flask_app:app"
    old = watcher.wait_for(launch(command))
    new = launch(command, port=old.port)
    wait_for_registered(new, 1)
    old.signal(signal.SIGTERM)
    assert old.wait() == 0
    assert new.call().ok
    assert (watcher.departures, len(new.keepers())) == ({}, 1)


def test_a_worker_that_is_signalled_while_it_imports_still_drains(launch, watcher):
    app = watcher.wait_for(launch(SOLE_WORKER, APP_IMPORT_SECONDS=1.5, DISCOVERY_DRAIN=2))
    os.kill(pid(app), signal.SIGKILL)
    app.wait_for(lambda: app.output.count("app: importing") == 2)
    app.signal(signal.SIGTERM)
    watcher.wait_until_gone(app)
    assert app.call().ok
    assert (app.wait(), watcher.flaps) == (0, 0)


@pytest.mark.parametrize(
    "command",
    [f"{GUNICORN} --max-requests 3 flask_app:app", f"{UVICORN} --limit-max-requests 3 bare_app:app"],
    ids=["gunicorn", "uvicorn"],
)
def test_a_draining_worker_is_not_recycled(launch, watcher, command):
    app = watcher.wait_for(launch(command, DISCOVERY_DRAIN=60))
    app.signal(signal.SIGTERM)
    watcher.wait_until_gone(app)
    for _ in range(8):
        assert app.call().ok
        time.sleep(0.05)  # uvicorn counts ten times a second


def test_a_master_that_is_slow_to_act_on_a_group_signal_still_drains(launch, watcher):
    app = watcher.wait_for(launch(SOLE_WORKER, DISCOVERY_DRAIN=2))
    app.signal(signal.SIGSTOP)
    app.signal_group(signal.SIGTERM)
    time.sleep(VERDICT_SECONDS + 0.5)
    app.signal(signal.SIGCONT)
    watcher.wait_until_gone(app)
    time.sleep(0.2)
    assert app.call().ok
    assert app.wait() == 0


def test_the_keepers_socket_is_never_put_where_others_can_reach_it(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as base:
        monkeypatch.setattr(tempfile, "tempdir", base)
        folder = wire.private_folder()
        assert (os.path.dirname(folder), os.stat(folder).st_mode & 0o777) == (base, 0o700)
        os.chmod(folder, 0o755)
        assert wire.private_folder() != folder


def test_each_worker_hears_each_event_once_and_a_listener_shapes_the_record(launch, watcher, caller, name):
    app = watcher.wait_for(launch(f"{GUNICORN} -w 2 --preload flask_app:app", DISCOVERY_MANAGEMENT_PORT=9))
    wait_for_registered(app, 2)
    assert [each.metadata for each in watcher.instances] == [{"hook": "yes"}]
    assert [each.port for each in caller.client.get_instances(f"{name}-management")] == [9]
    app.signal(signal.SIGTERM)
    assert app.wait() == 0
    for worker in registered_workers(app):
        heard = [line.split()[1] for line in app.output.splitlines() if line.endswith(f"Event in {worker}")]
        assert heard == [
            f"Instance{step}Event"
            for step in ("PreRegistered", "Registered", "PreDeregistered", "Deregistered")
        ]
    assert not caller.backend.get_instances(f"{name}-management")


def test_a_backends_own_registration_reaches_the_keeper(launch, watcher):
    watcher.wait_for(launch(f"{GUNICORN} custom_app:app"))
    assert [each.metadata for each in watcher.instances] == [{"written_by": "keeper", "colour": "green"}]


@pytest.mark.parametrize(
    "server",
    [
        f"{GUNICORN} -k gevent --preload flask_app:app",
        f"{UWSGI} --py-call-uwsgi-fork-hooks --http 127.0.0.1:{{port}}",
        f"{UWSGI} --lazy-apps --http 127.0.0.1:{{port}}",
    ],
    ids=["gevent", "uwsgi", "uwsgi-lazy"],
)
def test_a_worker_follows_what_its_master_looked_up_before_forking(launch, watcher, name, server):
    app = watcher.wait_for(launch(server, APP_LOOK_UP=name))
    wait_until(lambda: app.call(f"/lookup/{name}").json() == [app.port])


@pytest.mark.parametrize("server", [UWSGI, "uwsgi --processes 2 --module flask_app:app"])
@pytest.mark.parametrize("env", [{"APP_LOOK_UP": "orders"}, {"DISCOVERY_FAIL_FAST": "true"}])
def test_a_uwsgi_master_that_would_fork_unsafely_refuses_to_use_the_registry(launch, server, env):
    app = launch(f"{server} --need-app --http-socket 127.0.0.1:{{port}}", **env)
    assert (app.wait() != 0, "--py-call-uwsgi-fork-hooks" in app.output) == (True, True)


def test_a_fresh_workers_first_request_has_the_record(launch, watcher):
    app = watcher.wait_for(launch(f"{GUNICORN} --max-requests 1 flask_app:app"))
    assert [app.call("/status/UP", "POST").status_code for _ in range(4)] == [200] * 4
