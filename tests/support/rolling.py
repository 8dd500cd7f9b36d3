"""Real apps under real servers, steady calls to them by name, and a rolling restart made of the two."""

import contextlib
import shlex
import signal
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests

from discovery import Discovery
from discovery.integrations.requests import LoadBalancedSession
from tests.support import BIN, Process, free_port, require, wait_until

APPS = Path(__file__).parent / "apps"
GUNICORN = "gunicorn --no-control-socket -b 127.0.0.1:{port}"
UVICORN = "uvicorn --no-access-log --port {port}"
FLASK = f"{GUNICORN} -w 2 flask_app:app"
FASTAPI = f"{UVICORN} fastapi_app:app"


class App(Process):
    """A command, run in tests/support/apps with this environment's programs, and `{port}` filled in."""

    def __init__(self, command, url, name, env=None, cwd=APPS, port=None):
        self.port = port or free_port()
        words = [word.replace("{port}", str(self.port)) for word in shlex.split(command)]
        if "uwsgi" in words:  # The one server that the `dev` extra leaves out.
            words[words.index("uwsgi")] = require("uwsgi", "pip install uwsgi, which needs a C compiler")
        settings = {"DISCOVERY_URL": url, "DISCOVERY_NAME": name, "PATH": f"{BIN}:/usr/bin:/bin"}
        super().__init__(*words, env=settings | (env or {}), cwd=cwd)

    def call(self, path="/", method="GET"):
        """Directly, on a new connection."""
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, f"http://127.0.0.1:{self.port}{path}", timeout=30)

    def keepers(self):
        found = []
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or []
            if "discovery.lifecycle.keeper" in words and words[-1].endswith(f":{self.port}"):
                found.append(process)
        return found


class Watcher:
    """Follows a service as a caller does, and counts how often each port stops being callable."""

    def __init__(self, discovery, name):
        self.name = name
        self.ports = set()
        self.instances = ()
        self.departures = Counter()
        self.arrivals = Counter()
        self._subscription = discovery.client.subscribe(name, self._see)

    def _see(self, snapshot):
        ports = {instance.port for instance in snapshot.instances}
        self.departures.update(self.ports - ports)
        self.arrivals.update(ports - self.ports)
        self.instances, self.ports = snapshot.instances, ports

    @property
    def flaps(self):
        return sum(count - 1 for count in self.arrivals.values())

    def wait_for(self, app, timeout=90):
        app.wait_for(lambda: app.port in self.ports, timeout, f"port {app.port} to be listed")
        return app

    def wait_until_gone(self, app, timeout=20):
        wait_until(lambda: app.port not in self.ports, timeout, f"port {app.port} to be delisted")

    def close(self):
        self._subscription.close()


class Traffic:
    """Steady calls to `http://NAME/` for the length of a `with` block, and for five minutes at most."""

    def __init__(self, discovery, name, method="POST", rate=50, callers=2):
        self.sent = 0
        self.failures = []
        self.answers = Counter()
        """By the `pid` in the answer."""
        self._lock = threading.Lock()
        self._done = threading.Event()
        arguments = discovery, method, f"http://{name}/", callers / rate
        self._threads = [threading.Thread(target=self._call, args=arguments) for _ in range(callers)]

    def _call(self, discovery, method, url, interval):
        deadline = time.monotonic() + 300
        with LoadBalancedSession(discovery) as session:
            while not self._done.is_set() and (started := time.monotonic()) < deadline:
                try:
                    response = session.request(method, url, data=b"order" * (method == "POST"), timeout=30)
                    response.raise_for_status()
                    pid, failure = response.json().get("pid"), None
                except Exception as error:
                    pid, failure = None, repr(error)
                with self._lock:
                    self.sent += 1
                    if failure:
                        self.failures.append(failure)
                    else:
                        self.answers[pid] += 1
                self._done.wait(started + interval - time.monotonic())

    def wait_for_more(self, calls=10):
        goal = self.sent + calls
        wait_until(lambda: self.sent >= goal, 60, f"{calls} more calls")

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exc_info):
        self._done.set()
        for thread in self._threads:
            thread.join()


@dataclass
class Outcome:
    sent: int
    failures: list
    flaps: int
    """How often a replica was delisted while it was meant to serve, or came back once it had gone."""
    exit_statuses: list


def terminate(app):
    app.signal(signal.SIGTERM)


def rolling_restart(
    url,
    command=FLASK,
    *,
    name="rolling",
    replicas=2,
    retries=0,
    method="POST",
    rate=50,
    env=None,
    stop=terminate,
    **settings,
):
    """Replace each replica under steady calls: start its successor, see that listed, then `stop` it.

    `env` goes to the apps and `settings` to the caller. `retries=None` leaves the caller's default.
    """
    with contextlib.ExitStack() as stack:
        caller = stack.enter_context(Discovery(url, retries=retries, disk_cache=False, **settings))
        watcher = Watcher(caller, name)

        def launch():
            return stack.enter_context(App(command, url, name, env))

        old = [watcher.wait_for(app) for app in [launch() for _ in range(replicas)]]
        new, statuses, early = [], [], 0
        with Traffic(caller, name, method, rate) as traffic:
            for app in old:
                new.append(watcher.wait_for(launch()))
                traffic.wait_for_more()
                early += app.port not in watcher.ports
                stop(app)
                statuses.append(app.wait(120))
                watcher.wait_until_gone(app, 120)
                traffic.wait_for_more()
        early += sum(app.port not in watcher.ports for app in new)
        return Outcome(traffic.sent, traffic.failures, watcher.flaps + early, statuses)
