"""A real etcd, of one member or several. Set ETCD_BINARY to try another version."""

import os
import subprocess

from tests.support.ports import free_port
from tests.support.processes import Process, require
from tests.support.registries import RealRegistry


class Etcd(RealRegistry):
    """One member, which tests can kill, empty and freeze. Its address never changes."""

    scheme = "etcd"

    def __init__(self, *flags, host="127.0.0.1", spawn=Process, tls=None):
        """`spawn` may be a network namespace's. `tls` is (CA, server's PEM, client's PEM), as paths."""
        self.binary = os.environ.get("ETCD_BINARY") or require("etcd", "install Debian's etcd-server")
        super().__init__()
        self.address, self._tls = f"{host}:{self.port}", tls
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.name = self.address.replace(":", "-")
        self.members = [self]
        self._spawn, self._flags, self._client_flags = spawn, list(flags), []
        if tls:
            ca, server, client = tls
            self._flags += [f"--trusted-ca-file={ca}", f"--cert-file={server}", f"--key-file={server}"]
            self._flags += ["--client-cert-auth"]
            self._client_flags = [f"--cacert={ca}", f"--cert={client}", f"--key={client}"]

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://{self.address}"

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
        return self.process

    def wait_until_ready(self):
        serving = ("serving client traffic", "serving client requests")
        self.process.wait_for(lambda: any(text in self.process.output for text in serving), what="etcd")
        return self

    def ctl(self, *arguments, input=None):
        etcdctl = require("etcdctl", "install Debian's etcd-client")
        command = [etcdctl, f"--endpoints={self.url}", *self._client_flags, *map(str, arguments)]
        done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout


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
