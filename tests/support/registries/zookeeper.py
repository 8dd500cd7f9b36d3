import contextlib
import os
from pathlib import Path

from kazoo.client import KazooClient

from tests.support import Process, require, unavailable
from tests.support.registries import RealRegistry

JAR = Path("/usr/share/java/zookeeper.jar")
# Debian's jar names its libraries, but not this one, which TLS needs.
CLASSPATH = os.environ.get("ZOOKEEPER_CLASSPATH", f"{JAR}:{JAR.with_name('netty-codec.jar')}")
HOW = "apt-get install zookeeper, or set ZOOKEEPER_CLASSPATH to a release's lib/*"


class Server(RealRegistry):
    scheme = "zookeeper"

    def configuration(self):
        return {
            "dataDir": self.folder,
            "clientPort": self.port,
            "clientPortAddress": "127.0.0.1",
            "admin.enableServer": "false",
            "maxClientCnxns": 0,
            # A short tick lets tests ask for sessions that expire quickly.
            "tickTime": 250,
            "maxSessionTimeout": 60_000,
            "forceSync": "no",
            "preAllocSize": 1024,
        }

    def launch(self):
        java = require("java", HOW)
        if "ZOOKEEPER_CLASSPATH" not in os.environ and not JAR.exists():
            unavailable(f"ZooKeeper is not installed: {HOW}")
        file = self.folder / "zoo.cfg"
        file.write_text("".join(f"{key}={value}\n" for key, value in self.configuration().items()))
        return Process(
            java,
            *("-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"),
            "-Dzookeeper.jmx.log4j.disable=true",
            "-Dznode.container.checkIntervalMs=1000",
            *("-cp", CLASSPATH, "org.apache.zookeeper.server.quorum.QuorumPeerMain", file),
        )

    @contextlib.contextmanager
    def client(self, **options):
        """A plain kazoo client, to stand for other tools."""
        client = KazooClient(f"127.0.0.1:{self.port}", **options)
        client.start(timeout=60)
        try:
            yield client
        finally:
            client.stop()
            client.close()
