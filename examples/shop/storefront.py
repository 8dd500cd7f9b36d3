"""What customers see. Flask, calling `orders` by name with requests."""

import os

from flask import Flask
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from discovery.integrations.flask import enable_discovery
from discovery.integrations.requests import LoadBalancedSession

app = Flask(__name__)
enable_discovery(app, name="storefront")
session = LoadBalancedSession()


@app.get("/items/<item>")
def show(item):
    response = session.get(f"http://orders/quotes/{item}", timeout=5)
    response.raise_for_status()
    quote = response.json()
    return {
        "item": item,
        "available": quote["available"],
        "via": [f"storefront (pid {os.getpid()})", *quote["via"]],
    }


@app.get("/metrics")
def metrics():
    return generate_latest(), {"Content-Type": CONTENT_TYPE_LATEST}
