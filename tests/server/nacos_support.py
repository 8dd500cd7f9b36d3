"""What the Nacos door's tests share."""

import contextlib
import json
import queue

import grpc
import pytest

from discovery.nacos.payload import STREAM_METHOD, UNARY_METHOD, pack, unpack


class Raw:
    """A client on grpcio that does only what a test tells it."""

    def __init__(self, port, *, set_up=True, token=None):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.insecure_channel(f"127.0.0.1:{port + 1000}", options)
        self.token, self.outbox = token, queue.SimpleQueue()
        if set_up:
            self.stream = self.channel.stream_stream(STREAM_METHOD)(iter(self.outbox.get, None), timeout=120)
            self.tell("ConnectionSetupRequest", abilityTable={}, labels={"AppName": "raw"})
            assert self.next_push()[0] == "SetupAckRequest"

    def send(self, data):
        envelope = unpack(self.channel.unary_unary(UNARY_METHOD)(data, timeout=30))
        return {"kind": envelope.type, **json.loads(envelope.body)}

    def ask(self, kind, **body):
        return self.send(pack(body, self.token, name=kind))

    def tell(self, kind, **body):
        self.outbox.put(pack(body, name=kind))

    def next_push(self):
        envelope = unpack(next(self.stream))
        return envelope.type, json.loads(envelope.body)

    def register(self, name, port, type="registerInstance", **fields):
        instance = {"ip": "127.0.0.1", "port": port, **fields}
        return self.ask("InstanceRequest", serviceName=name, type=type, instance=instance)

    def hosts(self, name, **fields):
        return self.ask("ServiceQueryRequest", serviceName=name, **fields)["serviceInfo"]["hosts"]

    def await_ports(self, *ports):
        while True:
            kind, body = self.next_push()
            if kind == "NotifySubscriberRequest" and ports_of(body["serviceInfo"]["hosts"]) == list(ports):
                return body["serviceInfo"]

    def close(self):
        self.outbox.put(None)
        self.channel.close()


def ports_of(hosts):
    return sorted(host["port"] for host in hosts)


@pytest.fixture
def raw():
    with contextlib.ExitStack() as stack:
        yield lambda port, **options: stack.enter_context(contextlib.closing(Raw(port, **options)))
