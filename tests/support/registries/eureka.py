"""Spring Cloud Netflix's Eureka server, from examples/java/eureka-server."""

import requests

from tests.support.java import start_java
from tests.support.registries import RealRegistry

# With Eureka's defaults, each change takes up to 30 s to show and a dead instance may stay for good.
QUICK = {
    "eureka.server.use-read-only-response-cache": "false",
    # Its other cache misses a change that is made while it loads, until it expires.
    "eureka.server.response-cache-auto-expiration-in-seconds": 1,
    "eureka.server.enable-self-preservation": "false",
    "eureka.server.eviction-interval-timer-in-ms": 1000,
}


class Server(RealRegistry):
    """`Server(properties={})` keeps Eureka's defaults."""

    scheme = "eureka"

    def __init__(self, properties=QUICK):
        super().__init__()
        self.properties = properties
        self.base = f"http://127.0.0.1:{self.port}/eureka"

    def launch(self):
        properties = {"server.port": self.port, "server.tomcat.basedir": self.folder, **self.properties}
        return start_java("eureka-server", "example.EurekaServer", properties=properties, cwd=self.folder)

    def wait_until_ready(self):
        self.process.wait_for_output("Started Eureka Server", timeout=170)
        super().wait_until_ready()

    def api(self, method, path, **options):
        with requests.Session() as session:
            session.trust_env = False
            session.headers["Accept"] = "application/json"
            return session.request(method, self.base + path, timeout=30, **options)
