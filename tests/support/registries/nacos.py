"""Nacos servers: r-nacos, since Nacos' own is not published to Maven Central, and our own door."""

import requests

from tests.support import Process, require
from tests.support.registries import RealRegistry, native


class Server(RealRegistry):
    scheme = "nacos"
    port_offsets = (1000,)

    def __init__(self, program="rnacos", **options):
        """`options` are r-nacos' variables, without `RNACOS_`."""
        super().__init__()
        self.program, self.options = program, options

    def launch(self):
        options = {
            "SDK_HOST": "127.0.0.1",
            "HTTP_PORT": self.port,
            "HTTP_CONSOLE_PORT": 0,
            "HTTP_WORKERS": 1,
            "DATA_DIR": self.folder,
            "ENABLE_METRICS": "false",
            # Left on, it keeps an address's first metadata over all that is registered there later.
            "NAMING_INSTANCE_METADATA_PERSISTENCE_ENABLE": "false",
            # It would connect to each persistent instance.
            "NAMING_PERPETUAL_INSTANCE_PROBE_INTERVAL_SECOND": 0,
            **self.options,
        }
        env = {f"RNACOS_{name}": value for name, value in options.items()} | {"RUST_LOG": "warn"}
        return Process(
            require(self.program, "run .ci/install-nacos (with --release for rnacos-release)"),
            env=env,
            cwd=self.folder,
        )


class Door(native.Server):
    """Our own server, by its Nacos door. `native_url` and `http` lead to its own port."""

    port_offsets = (1, 1001)

    def __init__(self, *arguments, env=None):
        super().__init__(env=env)
        self.nacos_port = self.port + 1
        self.arguments = ("--nacos-port", self.nacos_port, *arguments)

    @property
    def url(self):
        return f"nacos://127.0.0.1:{self.nacos_port}"

    @property
    def native_url(self):
        return super().url

    def call(self, method, path, *, headers=None, data=None, **params):
        """A request to Nacos' HTTP API, such as `GET /v1/ns/service/list`."""
        return call_http(self.nacos_port, method, f"/nacos{path}", headers=headers, data=data, params=params)


def call_http(port, method, path, **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, f"http://127.0.0.1:{port}{path}", timeout=60, **options)
