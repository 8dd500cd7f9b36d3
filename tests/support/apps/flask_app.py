import os
import time

import options
from flask import Flask, request

from discovery.integrations.flask import current_discovery, enable_discovery

app = Flask(__name__)
if "APP_NO_HOOK" not in os.environ:
    discovery = enable_discovery(app, **options.hook_arguments())
    if "APP_LOOK_UP" in os.environ:
        discovery.client.get_instances(os.environ["APP_LOOK_UP"])
options.install_own_handler()


@app.route("/", methods=["GET", "POST"])
def index():
    request.get_data()
    if "sleep" in request.args:
        options.say("sleeping")
        time.sleep(float(request.args["sleep"]))
    return {"pid": os.getpid()}


@app.post("/status/<status>")
def set_status(status):
    current_discovery.registry.set_status(current_discovery.registration, status)
    return {"pid": os.getpid()}


@app.get("/lookup/<name>")
def lookup(name):
    return [instance.port for instance in current_discovery.client.get_instances(name)]
