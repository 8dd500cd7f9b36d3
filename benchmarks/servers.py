"""The servers under test, set up for speed. Their data is on tmpfs, as ours is in memory."""

import contextlib
import os
import tempfile

from tests.support import Process, require
from tests.support.etcd import Etcd
from tests.support.registries import consul, nacos, native, zookeeper

OURS = "discovery-commons"


class _ZooKeeper(zookeeper.Server):
    def configuration(self):
        return super().configuration() | {"tickTime": 2000}

    def launch(self):
        # The tests' server turns off the optimising compiler, to start quickly.
        (file := self.folder / "zoo.cfg").write_text(
            "".join(f"{k}={v}\n" for k, v in self.configuration().items())
        )
        options = ("-Xms32m", "-Xmx2g", "-XX:+UseSerialGC", "-Dzookeeper.jmx.log4j.disable=true")
        main = "org.apache.zookeeper.server.quorum.QuorumPeerMain"
        return Process(require("java", zookeeper.HOW), *options, "-cp", zookeeper.CLASSPATH, main, file)


SERVERS = {
    OURS: native.Server,
    "etcd": lambda: Etcd("--log-level=info"),
    "Consul": lambda: consul.Server(limits={"http_max_conns_per_client": 10_000}),
    "ZooKeeper": _ZooKeeper,
    "r-nacos": lambda: nacos.RNacos(program="rnacos-release", HTTP_WORKERS=os.cpu_count()),
}


@contextlib.contextmanager
def started(system):
    usual, tempfile.tempdir = tempfile.tempdir, "/dev/shm"
    try:
        server = SERVERS[system]()
    finally:
        tempfile.tempdir = usual
    with server:
        yield server
