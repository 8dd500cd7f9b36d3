import sys

from tests.support import Process
from tests.support.registries import RealRegistry


class Server(RealRegistry):
    """`discovery serve`, with any further arguments and environment variables."""

    scheme = "native"

    def __init__(self, *arguments, env=None):
        super().__init__()
        self.arguments, self.env = arguments, env

    @property
    def http(self):
        return f"http://127.0.0.1:{self.port}"

    def launch(self):
        command = (sys.executable, "-m", "discovery", "serve", "--port", self.port, "--data-dir", self.folder)
        return Process(*command, *self.arguments, env=self.env)

    def wait_until_ready(self):
        self.process.wait_for_output("ready on")
