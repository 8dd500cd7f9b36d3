"""The app that each hand-written recipe registers: at import, with a farewell at exit, as is usual."""

import os

from flask import Flask, request

NAME, PORT = os.environ["DISCOVERY_NAME"], int(os.environ["PORT"])
REGISTRY = os.environ["DISCOVERY_URL"].partition("://")[2]

app = Flask(__name__)


@app.post("/")
def index():
    request.get_data()
    return {"pid": os.getpid()}
