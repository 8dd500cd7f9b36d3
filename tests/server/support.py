"""Plain clients of a server's two doors, which share no code with the SDK's."""

import contextlib
import itertools
import json
import uuid
from urllib.parse import quote

import requests
from websockets.sync.client import connect

from discovery import Discovery


def unique():
    return f"orders-{uuid.uuid4().hex[:8]}"


def record(name, port=8001, **fields):
    return {"service_id": name, "host": "127.0.0.1", "port": port, "instance_id": str(port), **fields}


def path(name, instance_id=None, action=None):
    parts = [name] if instance_id is None else [name, "instances", instance_id]
    return "/".join(["/v1/services", *(quote(part, safe="") for part in parts), *filter(None, [action])])


def sdk(server, **settings):
    return Discovery(server.url, disk_cache=False, **settings)


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


class Http:
    def __init__(self, server, token=None):
        self.base, self.token = server.http, token

    def send(self, method, target, body=None, headers=(), **options):
        with requests.Session() as session:
            session.trust_env = False
            headers = bearer(self.token) | dict(headers)
            return session.request(
                method, self.base + target, json=body, headers=headers, timeout=30, **options
            )

    def __call__(self, method, target, body=None, **query):
        """The JSON of an answer that must be a success."""
        response = self.send(method, target, body, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def statuses(self, name, **query):
        listed = self("GET", path(name) + "/instances", all="true", **query)
        return {instance["instance_id"]: instance["status"] for instance in listed}


class Socket(contextlib.ExitStack):
    def __init__(self, server, token=None, query="", **options):
        super().__init__()
        uri = f"ws://127.0.0.1:{server.port}/v1/connect?{query}"
        options = {"proxy": None, "max_size": None, "max_queue": None, "close_timeout": 0.2, **options}
        self.raw = self.enter_context(connect(uri, additional_headers=bearer(token), **options))
        self.pushes = []
        self._ids = itertools.count(1)
        self._unread = []

    def next(self):
        while not self._unread:
            message = json.loads(self.raw.recv(30))
            self._unread = message if isinstance(message, list) else [message]
        return self._unread.pop(0)

    def reply(self):
        while (message := self.next())["op"] != "reply":
            self.pushes.append(message)
        return message

    def ask(self, op, **fields):
        self.raw.send(json.dumps({"op": op, "id": next(self._ids), **fields}))
        return self.reply()

    def do(self, op, **fields):
        reply = self.ask(op, **fields)
        assert "error" not in reply, reply
        return reply
