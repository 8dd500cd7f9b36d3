"""Failed requests in a rolling restart: our hook, beside a hand-written recipe on the same registry."""

import subprocess
from pathlib import Path

from benchmarks.servers import OURS, started
from tests.support import require
from tests.support.rolling import GUNICORN, rolling_restart

RECIPES = {"Consul": "with_consul", "ZooKeeper": "with_kazoo", "r-nacos": "with_nacos"}


def _restart(url, app, name, env=None):
    """One worker, which is the recipes' best case. The caller follows the registry, with retries off."""
    outcome = rolling_restart(url, f"{GUNICORN} {app}", name=name, replicas=4, rate=200, env=env)
    return len(outcome.failures), outcome.sent


def _nacos_sdk():
    python = require("nacos-sdk-python", "run .ci/install-nacos")
    return subprocess.check_output(
        [python, "-c", "import site; print(*site.getsitepackages())"], text=True
    ).strip()


def failures():
    """Yields the registry, then failed and sent requests with our hook and with the recipe."""
    for system in (OURS, *RECIPES):
        with started(system) as server:
            ours, theirs = _restart(server.url, "flask_app:app", "ours"), None
            if recipe := RECIPES.get(system):
                app = f"--env PORT={{port}} --pythonpath {Path(__file__).parent / 'recipes'} {recipe}:app"
                env = {"PYTHONPATH": _nacos_sdk()} if system == "r-nacos" else None
                theirs = _restart(server.url, app, "theirs", env)
        yield system, ours, theirs
