"""Network namespaces for tests: hosts that share this machine's files and nothing of its network."""

import contextlib
import ctypes
import os
import subprocess
import sys
import uuid

from tests.support.processes import Process, require, unavailable

_CLONE_NEWNET = 0x40000000


def _ip(*arguments):
    done = subprocess.run([require("ip", "install iproute2"), *arguments], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"ip {' '.join(arguments)}: {done.stderr.strip()}")


def _join(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


class Namespace:
    """A host with only a loopback interface. Closing it kills what it spawned."""

    address = "127.0.0.1"

    def __init__(self):
        if sys.platform != "linux" or os.geteuid() != 0:
            unavailable("network namespaces need root on Linux: run the tests with sudo")
        self.name = f"discovery-{uuid.uuid4().hex[:10]}"
        self._cleanup = contextlib.ExitStack()
        try:
            _ip("netns", "add", self.name)
        except OSError as error:
            unavailable(f"cannot make a network namespace; a container needs --privileged: {error}")
        self._cleanup.callback(_ip, "netns", "delete", self.name)
        self.ip("link", "set", "lo", "up")

    def ip(self, *arguments):
        _ip("-n", self.name, *arguments)

    def command(self, *command):
        """The command line that runs `command` on this host."""
        return [require("ip", "install iproute2"), "netns", "exec", self.name, *map(str, command)]

    def run(self, *command, input=None):
        done = subprocess.run(self.command(*command), input=input, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def spawn(self, *command, **options):
        return self._cleanup.enter_context(Process(*self.command(*command), **options))

    def nft(self, rules):
        """Load an nftables script, which touches only this host."""
        self.run(require("nft", "install nftables"), "-f", "-", input=rules)

    @contextlib.contextmanager
    def entered(self):
        """Move this thread to the host. Sockets, threads and processes made meanwhile stay there."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as target:
            _join(target)
            try:
                yield self
            finally:
                _join(home)

    def close(self):
        self._cleanup.close()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()


class Host(Namespace):
    """A member of a `Lan`, at `address` on its `eth0`."""

    def __init__(self, switch, number):
        super().__init__()
        self.address = f"10.77.0.{number}"
        self._switch, self._socket = switch, f"port{number}"
        switch.ip("link", "add", self._socket, "type", "veth", "peer", "name", "eth0", "netns", self.name)
        switch.ip("link", "set", self._socket, "master", "lan", "up")
        self.ip("address", "add", f"{self.address}/24", "dev", "eth0")
        self.ip("link", "set", "eth0", "up")
        self.ip("route", "add", "default", "dev", "eth0")

    def unplug(self):
        """Packets to and from the host vanish, as if it had lost power. Its own link stays up."""
        self._switch.ip("link", "set", self._socket, "nomaster")

    def plug_in(self):
        self._switch.ip("link", "set", self._socket, "master", "lan")


class Lan(Namespace):
    """A switch, with no way out to this machine's own interfaces. Closing it closes its hosts."""

    def __init__(self):
        super().__init__()
        self.hosts = []
        self.ip("link", "add", "lan", "up", "type", "bridge", "mcast_snooping", "0")

    def host(self):
        self.hosts.append(self._cleanup.enter_context(Host(self, len(self.hosts) + 1)))
        return self.hosts[-1]


if __name__ == "__main__":  # python -m tests.support.namespaces COMMAND... runs it on a network of its own
    with Lan() as lan:
        sys.exit(subprocess.call(lan.host().command(*sys.argv[1:])))
