"""The same work for each registry. Ours goes through the public SDK; each peer gets its leanest route.

`follow` calls back with the number of instances, once the subscriber holds them all as decoded records.
"""

import http.client
import itertools
import logging
import os
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode, urlsplit

import msgspec

from benchmarks.servers import OURS
from discovery import Discovery, Registration

IN_FLIGHT = 64
encode, decode = msgspec.json.encode, msgspec.json.decode


def record(service, number):
    host = f"127.{number >> 16 & 255}.{number >> 8 & 255}.{number & 255}"
    return Registration(
        service_id=service, host=host, port=8080, metadata={"zone": "eu-1a", "version": "1.4.2"}
    )


def _in_threads(function, items):
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        list(pool.map(lambda first: deque(map(function, items[first::IN_FLIGHT]), 0), range(IN_FLIGHT)))


def _pipelined(start, items, finish):
    window = deque()
    for item in items:
        window.append(start(item))
        if len(window) == IN_FLIGHT:
            finish(window.popleft())
    for pending in window:
        finish(pending)


def _chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def _in_background(function):
    threading.Thread(target=function, daemon=True).start()


class Sdk:
    def __init__(self, url):
        self.discovery = Discovery(url)
        self.register = self.discovery.registry.register
        self.deregister = self.discovery.registry.deregister

    def register_each(self, records):
        _in_threads(self.register, records)

    def register_all(self, records):
        for chunk in _chunks(records, 1000):
            self.discovery.registry.register_all(chunk)

    def follow(self, service, callback):
        self.discovery.client.subscribe(service, lambda snapshot: callback(len(snapshot.instances)))

    def lookup_url(self, service):
        host, port = self.discovery.backend.url.hosts[0]
        return f"http://{host}:{port}/v1/services/{service}/instances"


class Etcd:
    """Bare gRPC calls. Keys are spread over many leases, as those of many processes would be."""

    lookup_url = None

    def __init__(self, url):
        import grpc

        from discovery.server.cluster.messages import pb

        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self._pb, self._channel = pb, grpc.insecure_channel(urlsplit(url).netloc, options)
        self._leases = None

    def _method(self, name):
        return self._channel.unary_unary(f"/etcdserverpb.{name}", lambda message: message.SerializeToString())

    def _put(self, record):
        if not self._leases:
            grant, ids = self._method("Lease/LeaseGrant"), range(os.getpid() << 12, (os.getpid() << 12) + 500)
            _pipelined(lambda lease: grant.future(self._pb.Grant(ttl=3600, id=lease)), ids, _result)
            self._leases = itertools.cycle(ids)
        return self._pb.Put(key=self._key(record), value=encode(record), lease=next(self._leases))

    def _key(self, record):
        return f"/services/{record.service_id}/{record.instance_id}".encode()

    def register(self, record):
        self._method("KV/Put")(self._put(record))

    def deregister(self, record):
        self._method("KV/DeleteRange")(self._pb.Delete(key=self._key(record)))

    def register_each(self, records):
        put = self._method("KV/Put")
        _pipelined(lambda record: put.future(self._put(record)), records, _result)

    def register_all(self, records):
        for chunk in _chunks(records, 128):  # its limit for a transaction
            self._method("KV/Txn")(self._pb.Txn(operations=[{"put": self._put(record)} for record in chunk]))

    def follow(self, service, callback):
        pb, span = (
            self._pb,
            {"key": f"/services/{service}/".encode(), "end": f"/services/{service}0".encode()},
        )
        first = pb.RangeReply.FromString(self._method("KV/Range")(pb.Range(**span)))
        instances = {item.key: decode(item.value) for item in first.items}
        watch = self._channel.stream_stream(
            "/etcdserverpb.Watch/Watch", pb.Watch.SerializeToString, pb.WatchReply.FromString
        )

        def requests():
            yield pb.Watch(create={**span, "revision": first.header.revision + 1})
            threading.Event().wait()

        def read():
            for reply in watch(requests()):
                for event in reply.events:
                    if event.deleted:
                        del instances[event.item.key]
                    else:
                        instances[event.item.key] = decode(event.item.value)
                callback(len(instances))

        _in_background(read)


def _result(future):
    return future.result()


class _Http:
    """One kept-alive connection for each thread, on the standard library's client, which is the leanest."""

    def __init__(self, url):
        self.address, self._local = urlsplit(url).netloc, threading.local()

    def call(self, method, path, body=None, headers=None):
        if not hasattr(self._local, "connection"):
            self._local.connection = http.client.HTTPConnection(self.address, timeout=600)
        self._local.connection.request(method, path, body, headers or {})
        response = self._local.connection.getresponse()
        body = response.read()
        assert response.status == 200, body
        return response, body

    def register_each(self, records):
        _in_threads(self.register, records)


class Consul(_Http):
    """Straight to the catalog, with no agent's bookkeeping and no health check: its cheapest write."""

    def _service(self, record):
        fields = {"Service": record.service_id, "Address": record.host, "Port": record.port}
        return {"ID": record.instance_id, "Meta": record.metadata, **fields}

    def _node(self, record):
        return f"node-{record.host.rpartition('.')[2]}"

    def register(self, record):
        body = {"Node": self._node(record), "Address": "127.0.0.1", "Service": self._service(record)}
        self.call("PUT", "/v1/catalog/register", encode(body | {"SkipNodeUpdate": True}))

    def deregister(self, record):
        self.call(
            "PUT",
            "/v1/catalog/deregister",
            encode({"Node": self._node(record), "ServiceID": record.instance_id}),
        )

    def register_all(self, records):
        for node in {self._node(record) for record in records} - self.__dict__.setdefault("nodes", set()):
            self.call("PUT", "/v1/catalog/register", encode({"Node": node, "Address": "127.0.0.1"}))
            self.nodes.add(node)
        for chunk in _chunks(records, 64):  # its limit for a transaction
            steps = [
                {"Verb": "set", "Node": self._node(each), "Service": self._service(each)} for each in chunk
            ]
            self.call("PUT", "/v1/txn", encode([{"Service": step} for step in steps]))

    def follow(self, service, callback):
        def read():
            index = 0
            while True:
                response, body = self.call("GET", f"/v1/health/service/{service}?index={index}")
                index = response.headers["X-Consul-Index"]
                callback(len(decode(body)))

        _in_background(read)

    def lookup_url(self, service):
        return f"http://{self.address}/v1/health/service/{service}?cached"


class ZooKeeper:
    """kazoo's asynchronous calls. A subscriber reads only the children that are new to it."""

    lookup_url = None

    def __init__(self, url):
        from kazoo.client import KazooClient

        logging.getLogger("kazoo").setLevel(logging.ERROR)
        self._client, self._parents = KazooClient(urlsplit(url).netloc, timeout=40), set()
        self._client.start(60)

    def _path(self, record):
        if (parent := f"/services/{record.service_id}") not in self._parents:
            self._client.ensure_path(parent)
            self._parents.add(parent)
        return f"{parent}/{record.instance_id}"

    def register(self, record):
        self._client.create(self._path(record), encode(record), ephemeral=True)

    def deregister(self, record):
        self._client.delete(self._path(record))

    def register_each(self, records):
        def create(record):
            return self._client.create_async(self._path(record), encode(record), ephemeral=True)

        _pipelined(create, records, lambda pending: pending.get())

    def register_all(self, records):
        for chunk in _chunks(records, 1000):
            with self._client.transaction() as transaction:
                for record in chunk:
                    transaction.create(self._path(record), encode(record), ephemeral=True)

    def follow(self, service, callback):
        instances = {}

        def changed(children):
            for name in instances.keys() - children:
                del instances[name]
            for name in set(children) - instances.keys():
                instances[name] = decode(self._client.get(f"/services/{service}/{name}")[0])
            callback(len(instances))

        self._client.ChildrenWatch(f"/services/{service}", changed)


class Nacos(_Http):
    """gRPC for pushes and batches. Single writes go over HTTP: a connection has one slot for each service."""

    def __init__(self, url):
        super().__init__(url)
        self._sdk = Sdk(url)
        self.register_all, self.follow = self._sdk.register_all, self._sdk.follow

    def _write(self, method, record):
        form = {"serviceName": record.service_id, "ip": record.host, "port": record.port}
        self.call(method, f"/nacos/v1/ns/instance?{urlencode(form | {'metadata': encode(record.metadata)})}")

    def register(self, record):
        self._write("POST", record)

    def deregister(self, record):
        self._write("DELETE", record)

    def lookup_url(self, service):
        return f"http://{self.address}/nacos/v1/ns/instance/list?serviceName={service}"


CLIENTS = {OURS: Sdk, "etcd": Etcd, "Consul": Consul, "ZooKeeper": ZooKeeper, "r-nacos": Nacos}
