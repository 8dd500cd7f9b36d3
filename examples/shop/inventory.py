"""Knows what is in stock. Flask, made by an app factory."""

import os

from flask import Flask
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from discovery.integrations.flask import enable_discovery

STOCK = {"tea": 12, "coffee": 7}


@enable_discovery(name="inventory")
def create_app():
    app = Flask(__name__)

    @app.get("/stock/<item>")
    def stock(item):
        return {"in_stock": STOCK.get(item, 0), "via": [f"inventory (pid {os.getpid()})"]}

    @app.get("/metrics")
    def metrics():
        return generate_latest(), {"Content-Type": CONTENT_TYPE_LATEST}

    return app
