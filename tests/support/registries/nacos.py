"""r-nacos, an independent Nacos server. Nacos' own is not published to Maven Central."""

from tests.support import Process, require
from tests.support.registries import RealRegistry


class Server(RealRegistry):
    scheme = "nacos"
    port_offsets = (1000,)

    def __init__(self, **options):
        """`options` are r-nacos' variables, without `RNACOS_`."""
        super().__init__()
        self.options = options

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
        return Process(require("rnacos", "run .ci/install-nacos"), env=env, cwd=self.folder)
