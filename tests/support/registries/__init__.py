"""Real registry servers. Each module here is named after a URL scheme, and has a `Server`."""

import importlib
import shutil
import signal
import tempfile
from pathlib import Path

from discovery import Discovery
from tests.support import free_port, wait_until


class RealRegistry:
    """A server on loopback that tests can kill, empty and freeze. Its address never changes."""

    scheme = None
    port_offsets = ()

    def __init__(self):
        self.port = free_port(also=self.port_offsets)
        self.folder = Path(tempfile.mkdtemp(prefix=f"discovery-test-{self.scheme}-"))
        self.process = None

    @property
    def url(self):
        return f"{self.scheme}://127.0.0.1:{self.port}"

    def launch(self):
        """Return the server's `Process`, keeping its data in `self.folder`."""
        raise NotImplementedError

    def wait_until_ready(self):
        self.process.wait_for_port(self.port, timeout=120)
        with Discovery(self.url, disk_cache=False) as probe:
            wait_until(lambda: probe.client.get_services() is not None, 120, f"{self.url} to answer")

    def start(self):
        self.process = self.launch()
        self.wait_until_ready()
        return self

    def kill(self):
        if self.process:
            self.process.close()
            self.process = None

    def start_empty(self):
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        return self.start()

    def freeze(self):
        self.process.signal_group(signal.SIGSTOP)

    def thaw(self):
        self.process.signal_group(signal.SIGCONT)

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info):
        self.close()


def real_registry(scheme):
    """A server that is not started yet: use it in `with`."""
    return importlib.import_module(f"{__name__}.{scheme}").Server()
