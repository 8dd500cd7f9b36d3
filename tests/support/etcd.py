"""A real etcd, of one member or several. Set ETCD_BINARY to try another version."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.ports import free_port
from tests.support.processes import Process, require


class Etcd:
    """One member, which tests can kill, empty and freeze. Its address never changes."""

    def __init__(self, *flags, host="127.0.0.1", spawn=Process, tls=None):
        """`spawn` may be a network namespace's. `tls` is (CA, server's PEM, client's PEM), as paths."""
        self.binary = os.environ.get("ETCD_BINARY") or require("etcd", "install Debian's etcd-server")
        self.address = f"{host}:{free_port()}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.name = self.address.replace(":", "-")
        self.members = [self]
        self.folder = Path(tempfile.mkdtemp(prefix="discovery-test-etcd-"))
        self.process = None
        self._spawn, self._flags, self._client_flags = spawn, list(flags), []
        if tls:
            ca, server, client = tls
            self._flags += [f"--trusted-ca-file={ca}", f"--cert-file={server}", f"--key-file={server}"]
            self._flags += ["--client-cert-auth"]
            self._client_flags = [f"--cacert={ca}", f"--cert={client}", f"--key={client}"]

    def launch(self):
        self.process = self._spawn(
            self.binary,
            f"--name={self.name}",
            f"--data-dir={self.folder / 'data'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            f"--initial-cluster={','.join(f'{member.name}={member.peer_url}' for member in self.members)}",
            "--logger=zap",
            *self._flags,
        )

    def wait_until_ready(self):
        serving = ("serving client traffic", "serving client requests")
        self.process.wait_for(lambda: any(text in self.process.output for text in serving), what="etcd")
        return self

    def start(self):
        self.launch()
        return self.wait_until_ready()

    def ctl(self, *arguments, input=None):
        etcdctl = require("etcdctl", "install Debian's etcd-client")
        command = [etcdctl, f"--endpoints={self.url}", *self._client_flags, *map(str, arguments)]
        done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def kill(self):
        if self.process:
            self.process.close()
            self.process = None

    def start_empty(self):
        shutil.rmtree(self.folder / "data")
        return self.start()

    def freeze(self):
        self.process.signal(signal.SIGSTOP)

    def thaw(self):
        self.process.signal(signal.SIGCONT)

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


class EtcdCluster:
    def __init__(self, size=3):
        self.members = [Etcd() for _ in range(size)]
        self.url = ",".join(member.url for member in self.members)

    def __enter__(self):
        try:
            for member in self.members:
                member.members = self.members
                member.launch()
            for member in self.members:
                member.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        for member in self.members:
            member.close()
