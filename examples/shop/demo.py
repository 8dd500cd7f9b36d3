"""Run two replicas of each shop service, kill one under traffic, and count the calls that fail.

It starts a registry of its own, unless DISCOVERY_URL names one.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import requests

from discovery import Discovery, DiscoveryError
from discovery.integrations.requests import LoadBalancedSession

# Port 0 is any free port: each app finds out which, and registers it.
SERVICES = {
    "storefront": "gunicorn --bind 127.0.0.1:0 --threads 4 --log-level warning storefront:app",
    "orders": "uvicorn --port 0 --log-level warning orders:app",
    "inventory": "gunicorn --bind 127.0.0.1:0 --threads 4 --log-level warning inventory:create_app()",
}
REPLICAS = 2
CALLS = 300


@contextlib.contextmanager
def running():
    """Yields a function that starts a Python module, and stops all that it started."""
    processes = []

    def start(*command):
        folder = Path(__file__).parent
        processes.append(
            subprocess.Popen([sys.executable, "-m", *command], cwd=folder, start_new_session=True)
        )
        return processes[-1]

    try:
        yield start
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)


def wait_for(what, condition):
    deadline = time.monotonic() + 45
    while time.monotonic() < deadline:
        with contextlib.suppress(DiscoveryError):
            if condition():
                return
        time.sleep(0.1)
    sys.exit(f"Gave up waiting for {what}.")


def start_registry(start, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start("discovery", "serve", "--port", str(port), "--data-dir", folder)
    os.environ["DISCOVERY_URL"] = f"native://127.0.0.1:{port}"


def send_traffic(session, midway=lambda: None):
    """Print who answered, and return how many calls failed. `midway` runs beside the calls."""
    answers, failed = Counter(), 0
    for number in range(CALLS):
        if number == CALLS // 2:
            threading.Timer(0.002, midway).start()
        try:
            response = session.get("http://storefront/items/tea", timeout=10)
            response.raise_for_status()
            answers.update(response.json()["via"])
        except requests.RequestException as error:
            failed += 1
            print(f"  failed: {error}")
    for who, count in sorted(answers.items()):
        print(f"  {who:<28} answered {count}")
    return failed


def main():
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory() as folder, running() as start_first, running() as start:
        os.environ["DISCOVERY_CACHE_DIR"] = folder
        os.environ["DISCOVERY_ADVERTISE_HOST"] = "127.0.0.1"  # a remote registry takes it only if told to
        if not os.environ.get("DISCOVERY_URL"):
            start_registry(start_first, os.path.join(folder, "registry"))
        with Discovery() as discovery, LoadBalancedSession(discovery) as session:
            wait_for("the registry", lambda: discovery.client.get_services() is not None)
            print(f"Starting {REPLICAS} replicas of {', '.join(SERVICES)} on {discovery.client.description}")
            # A registry may still list the crashed replicas of an earlier run.
            before = {name: set(discovery.client.get_instances(name)) for name in SERVICES}
            replicas = {
                name: [start(*line.split()) for _ in range(REPLICAS)] for name, line in SERVICES.items()
            }
            wait_for(
                "the services",
                lambda: all(
                    len({*discovery.client.get_instances(name)} - before[name]) >= REPLICAS
                    for name in SERVICES
                ),
            )

            print(f"\n{CALLS} calls to http://storefront/items/tea")
            failed = send_traffic(session)

            victim = replicas["orders"][0]
            print(f"\n{CALLS} more, with kill -9 of orders (pid {victim.pid}) midway")
            failed += send_traffic(session, victim.kill)
        print("\nStopping")
    print(f"{failed} of {2 * CALLS} calls failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
