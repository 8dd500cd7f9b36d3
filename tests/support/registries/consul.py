"""A real Consul. Set CONSUL_BINARY to try another version."""

import json
import os
import subprocess

import requests

from tests.support import Process, free_port, require
from tests.support.registries import RealRegistry


class Server(RealRegistry):
    """One Consul server, or with `join` a client agent of that server. `config` adds to its configuration."""

    scheme = "consul"

    def __init__(self, join=None, **config):
        self.program = os.environ.get("CONSUL_BINARY") or require(
            "consul", "install conda-forge's consul (micromamba install -c conda-forge consul)"
        )
        super().__init__()
        self.dns_port, self.gossip_port = free_port(), free_port()
        self.token = config.get("acl", {}).get("tokens", {}).get("master")
        ports = {"http": self.port, "dns": self.dns_port, "serf_lan": self.gossip_port, "server": free_port()}
        if "Consul v1.7." not in subprocess.check_output([self.program, "version"], text=True):
            ports["grpc_tls"] = -1
        role = (
            {"retry_join": [f"127.0.0.1:{join.gossip_port}"]} if join else {"server": True, "bootstrap": True}
        )
        self.config = {
            "node_name": f"node-{self.port}",
            "data_dir": str(self.folder / "data"),
            "bind_addr": "127.0.0.1",
            "client_addr": "127.0.0.1",
            "disable_update_check": True,
            "disable_anonymous_signature": True,
            "performance": {"raft_multiplier": 1},
            "log_level": "warn",
            **role,
            **config,
            "ports": ports | {"serf_wan": -1, "grpc": -1} | config.get("ports", {}),
        }

    def launch(self):
        file = self.folder / "config.json"
        file.write_text(json.dumps(self.config))
        return Process(self.program, "agent", "-config-file", file)

    def wait_until_ready(self):
        self.process.wait_for_port(self.port, timeout=120)
        node = self.config["node_name"]
        self.process.wait_for(
            lambda: "serfHealth" in self.api("GET", f"health/node/{node}").text, 120, "a leader"
        )

    def api(self, method, path, **options):
        """Consul's own API, as another tool would use it."""
        with requests.Session() as session:
            session.trust_env = False
            session.headers["X-Consul-Token"] = self.token
            return session.request(method, f"http://127.0.0.1:{self.port}/v1/{path}", timeout=30, **options)
