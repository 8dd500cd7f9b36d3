"""`discovery run`, with programs that know nothing of it and with apps that have the hook."""

import os
import shlex
import signal
import subprocess

import psutil
import pytest

from tests.support import free_port, is_listening, require, unavailable, wait_until
from tests.support.rolling import GUNICORN, rolling_restart

RUN = "discovery run --"
FILES = "python -m http.server -b 127.0.0.1"


def python(code):
    return f"python -c {shlex.quote(code)}"


@pytest.mark.parametrize(
    ("command", "status"),
    [("sh -c 'exit 7'", 7), ("sh -c 'kill -9 $$'", 137), ("no-such-program", 127), ("/dev/null", 126)],
)
def test_it_returns_the_commands_status(launch, command, status):
    app = launch(f"{RUN} {command}")
    assert (app.wait(), "Traceback" in app.output) == (status, False)


def test_it_needs_a_name(launch):
    app = launch(f"{RUN} true", DISCOVERY_NAME="")
    assert (app.wait(), "--name" in app.output) == (2, True)


def test_when_disabled_it_only_runs_the_command(launch):
    app = launch(f"{RUN} sh -c 'echo $$ \"$0\"' '--a b'", DISCOVERY_ENABLED="false")
    assert (app.wait(), app.output) == (0, f"{app.pid} --a b\n")


def test_a_program_with_no_hook_loses_nothing_in_a_rolling_restart(registry, name):
    env = {"APP_NO_HOOK": 1, "DISCOVERY_DRAIN": 1}
    outcome = rolling_restart(registry.url, f"{RUN} {GUNICORN} flask_app:app", name=name, replicas=1, env=env)
    assert (outcome.failures, outcome.flaps, outcome.exit_statuses) == ([], 0, [0])


def test_it_finds_the_port_of_a_grandchild_and_ends_it_with_the_shell(launch, watcher):
    app = launch(f"{RUN} sh -c '{FILES} 0; true'", DISCOVERY_DRAIN=2)
    [instance] = app.wait_for(lambda: watcher.instances)
    app.port = instance.port
    app.signal(signal.SIGTERM)
    watcher.wait_until_gone(app)
    assert app.call().ok
    assert (app.wait(), is_listening(app.port)) == (143, False)


def test_it_follows_the_health_path(launch, watcher, tmp_path):
    app = launch(f"discovery run --health-path /ready -- {FILES} {{port}}", cwd=tmp_path)
    app.wait_for_output("gave 404")
    assert not watcher.arrivals
    (tmp_path / "ready").touch()
    watcher.wait_for(app)
    (tmp_path / "ready").unlink()
    watcher.wait_until_gone(app)


def test_a_frozen_program_is_taken_out_until_it_thaws(launch, watcher):
    app = watcher.wait_for(launch(f"{RUN} {FILES} {{port}}", DISCOVERY_HEALTH_TIMEOUT=0.3))
    [program] = [each for each in psutil.Process(app.pid).children() if "http.server" in each.cmdline()]
    program.suspend()
    watcher.wait_until_gone(app)
    program.resume()
    watcher.wait_for(app)


def test_a_program_that_speaks_no_http_is_listed_and_gets_other_signals_at_once(launch, watcher):
    code = (
        "import signal, socket\n"
        "signal.signal(signal.SIGUSR1, lambda *_: print('got USR1'))\n"
        "server = socket.create_server(('127.0.0.1', {port}))\n"
        "while True: server.accept()[0].close()"
    )
    app = watcher.wait_for(launch(f"{RUN} {python(code)}"))
    app.signal(signal.SIGUSR1)
    app.wait_for_output("got USR1")
    assert watcher.departures == {}


def test_a_signal_that_lands_on_another_thread_is_not_lost(launch, watcher):
    app = watcher.wait_for(launch(f"{RUN} {FILES} {{port}}"))
    _, thread, *_ = sorted(psutil.Process(app.pid).threads(), key=lambda each: (each.id != app.pid, each.id))
    os.kill(thread.id, signal.SIGTERM)  # the kernel may pick any thread; this makes it pick that one
    watcher.wait_until_gone(app)
    assert app.wait() == 143


def test_a_second_port_is_never_guessed_about(launch, watcher):
    app_beside_metrics = f"sh -c '{FILES} {free_port()} & sleep 1; exec {FILES} {{port}}'"
    unsure = launch(f"{RUN} {app_beside_metrics}").wait_for_output("could be the app's")
    assert "DISCOVERY_ADVERTISE_PORT" in unsure.output
    wait_until(lambda: not watcher.ports)
    unsure.signal(signal.SIGTERM)
    unsure.wait()
    told = watcher.wait_for(launch(f"discovery run --port {{port}} -- {app_beside_metrics}"))
    assert watcher.ports == {told.port}


def test_an_app_with_the_hook_is_listed_once_under_the_commands_name(launch, watcher, caller, name):
    command = f"discovery run --name {name} -- env DISCOVERY_NAME=inner {GUNICORN} -w 2 flask_app:app"
    app = watcher.wait_for(launch(command, APP_IMPORT_SECONDS=1))
    assert [each.metadata for each in watcher.instances] == [{"hook": "yes"}]
    assert ("inner" in caller.client.get_services(), app.keepers()) == (False, [])
    app.wait_for(lambda: app.output.count("InstanceRegisteredEvent") == 2)
    app.signal(signal.SIGTERM)
    assert (app.wait(), watcher.flaps) == (0, 0)
    assert app.output.count("InstanceDeregisteredEvent") == 2


def test_killing_it_ends_the_program_too(launch, watcher):
    app = watcher.wait_for(launch(f"{RUN} sh -c '{FILES} {{port}}; true'"))
    app.signal(signal.SIGKILL)
    watcher.wait_until_gone(app)
    wait_until(lambda: not is_listening(app.port))


@pytest.fixture
def as_process_1():
    command = [require("unshare", "install util-linux"), "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        unavailable("cannot make a PID namespace: run the tests as root; a container needs --privileged")
    return shlex.join(command)


@pytest.mark.parametrize(
    "command",
    [
        f"{RUN} sh -c '(true &); exec {FILES} {{port}}'",
        "waitress-serve --listen 127.0.0.1:{port} flask_app:app",
    ],
    ids=["run", "hook"],
)
def test_as_process_1_it_reaps_orphans_and_stops(launch, watcher, as_process_1, command):
    app = watcher.wait_for(launch(f"{as_process_1} {command}"))
    [first] = psutil.Process(app.pid).children()
    assert psutil.STATUS_ZOMBIE not in [each.status() for each in first.children()]
    os.kill(first.pid, signal.SIGTERM)
    assert app.wait() == 143
    watcher.wait_until_gone(app)
