"""What tests vary in these apps, through variables that start with `APP_`."""

import os
import signal
import time
from pathlib import Path


def say(text):
    os.write(1, f"app: {text} in {os.getpid()}\n".encode())


def hook_arguments():
    say("importing")
    time.sleep(float(os.environ.get("APP_IMPORT_SECONDS", 0)))
    if seconds := os.environ.get("APP_SLOW_DRAIN_START"):  # as on a busy machine
        from discovery.lifecycle.servers.prefork import Gunicorn

        on_drain = Gunicorn.on_drain
        Gunicorn.on_drain = lambda server: (time.sleep(float(seconds)), on_drain(server))
    if port := os.environ.get("APP_METRICS_PORT"):
        from prometheus_client import start_http_server

        start_http_server(int(port), "127.0.0.1")
    return {"listeners": [_listen], "health": _check if "APP_SICK_FILE" in os.environ else None}


def install_own_handler():
    """As an app does that tidies up, and then lets its server stop."""
    if "APP_OWN_HANDLER" not in os.environ:
        return
    previous = signal.getsignal(signal.SIGTERM)

    def handle(number, frame):
        say("own handler")
        if not callable(previous):
            raise SystemExit(7)
        previous(number, frame)

    signal.signal(signal.SIGTERM, handle)


def _listen(event):
    say(type(event).__name__)
    if type(event).__name__ == "InstancePreRegisteredEvent":
        event.registration = event.registration.replace(
            metadata=event.registration.metadata | {"hook": "yes"}
        )


def _check():
    sick = Path(os.environ["APP_SICK_FILE"])
    while sick.with_suffix(".hang").exists():
        time.sleep(0.05)
    return not sick.exists()
