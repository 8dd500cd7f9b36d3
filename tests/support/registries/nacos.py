"""Nacos servers: r-nacos, Nacos' own if NACOS_HOME names an unpacked release, and our door."""

import base64
import contextlib
import os
import secrets
import shutil
from pathlib import Path
from urllib.parse import quote

import requests

from discovery import AuthError
from tests.support import Process, free_port, require, wait_until
from tests.support.registries import RealRegistry, native

TOKEN_SECONDS = 2


class _Nacos(RealRegistry):
    scheme = "nacos"

    def __init__(self, password=None):
        """With a password, it wants the user `nacos` to log in."""
        super().__init__()
        self.password = password

    @property
    def url(self):
        login = f"nacos:{quote(self.password, safe='')}@" if self.password else ""
        return f"nacos://{login}127.0.0.1:{self.port}"

    def wait_until_ready(self):
        def has_its_user():  # it knows of one some time after it starts to answer
            with contextlib.suppress(AuthError):
                RealRegistry.wait_until_ready(self)
                return True

        wait_until(has_its_user, 60)


class RNacos(_Nacos):
    port_offsets = (1000,)

    def __init__(self, program="rnacos", password=None, **options):
        """`options` are r-nacos' variables, without `RNACOS_`."""
        super().__init__(password)
        self.program, self.options = program, options
        if password:
            self.options |= {
                "ENABLE_OPEN_API_AUTH": "true",
                "INIT_ADMIN_USERNAME": "nacos",
                "INIT_ADMIN_PASSWORD": password,
                "API_LOGIN_TIMEOUT": TOKEN_SECONDS,
                "API_LOGIN_ONE_MINUTE_LIMIT": 1000,
            }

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


class JavaNacos(_Nacos):
    """Its Raft port listens on every interface: run the tests under `python -m tests.support.namespaces`."""

    port_offsets = (1000, 1001, -1000)

    def launch(self):
        home = Path(os.environ["NACOS_HOME"])
        shutil.copytree(home / "conf", self.folder / "conf", dirs_exist_ok=True)
        properties = {
            "nacos.standalone": "true",
            "nacos.deployment.type": "server",
            "nacos.home": self.folder,
            "nacos.inetutils.ip-address": "127.0.0.1",
            "nacos.server.main.port": self.port,
            "server.port": self.port,
            "nacos.console.port": free_port(),
            "nacos.core.api.compatibility.admin.enabled": "true",
            "nacos.core.auth.enabled": str(bool(self.password)).lower(),
            "nacos.core.auth.admin.enabled": str(bool(self.password)).lower(),
            "nacos.core.auth.server.identity.key": "peer",
            "nacos.core.auth.server.identity.value": secrets.token_hex(),
            "nacos.core.auth.plugin.nacos.token.secret.key": base64.b64encode(os.urandom(48)).decode(),
            "nacos.core.auth.plugin.nacos.token.expire.seconds": TOKEN_SECONDS,
            "spring.config.additional-location": f"file:{self.folder}/conf/",
            "logging.config": self.folder / "conf/nacos-logback.xml",
        }
        return Process(
            require("java", "install Java 17"),
            "-Xmx512m",
            "-XX:TieredStopAtLevel=1",
            *(f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in ("lang", "lang.reflect", "util")),
            *(f"-D{name}={value}" for name, value in properties.items()),
            "-jar",
            home / "target/nacos-server.jar",
            cwd=self.folder,
        )

    def wait_until_ready(self):
        def sets_password():
            paths = ("/nacos/v3/auth/user/admin", "/nacos/v1/auth/users/admin")
            return any(call_http(self.port, "POST", path, data={"password": self.password}) for path in paths)

        self.process.wait_for_port(self.port, timeout=120)
        if self.password:
            wait_until(sets_password, 60)
        super().wait_until_ready()


Server = JavaNacos if "NACOS_HOME" in os.environ else RNacos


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
