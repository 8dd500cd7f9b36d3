"""The Compose file's commands and variables, as plain processes on loopback, scraped by Prometheus."""

import contextlib
import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tests.server.support import Http
from tests.support import BIN, Process, free_port, require, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
TOKENS = {"ADMIN_TOKEN": "for-the-operators", "APP_TOKEN": "for-the-apps"}


def at(port, token=None):
    return Http(SimpleNamespace(http=f"http://127.0.0.1:{port}"), token)


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    text = re.sub(
        r"\$\{(\w+):\?.*?}", lambda match: TOKENS[match[1]], (EXAMPLES / "compose/compose.yaml").read_text()
    )
    services = yaml.safe_load(text)["services"]
    ports = {name: free_port() for name in services}
    with contextlib.ExitStack() as stack:
        for name, service in services.items():
            line = re.sub("7750|8000", str(ports[name]), service["command"]).replace("0.0.0.0", "127.0.0.1")
            program, *arguments = shlex.split(line.replace("/data", str(folder)))
            env = {
                key: value.replace("registry:7750", f"127.0.0.1:{ports['registry']}")
                for key, value in service["environment"].items()
            }
            env["DISCOVERY_CACHE_DIR"] = folder
            process = stack.enter_context(Process(BIN / program, *arguments, env=env, cwd=EXAMPLES / "shop"))
            process.wait_for_port(ports[name])
        wait_until(
            lambda: len(at(ports["registry"], TOKENS["ADMIN_TOKEN"]).send("GET", "/v1/services").json()) == 3,
            60,
        )
        yield ports


def test_the_shop_runs_with_tokens_and_no_manual_step(ports):
    wait_until(lambda: at(ports["storefront"]).send("GET", "/items/tea").ok)
    assert at(ports["registry"]).send("GET", "/v1/services").status_code == 401


def test_prometheus_finds_and_scrapes_the_shop_and_the_registry(ports, spawn, tmp_path):
    registry, login = (
        f"127.0.0.1:{ports['registry']}",
        {"authorization": {"credentials": TOKENS["APP_TOKEN"]}},
    )
    jobs = [
        {"job_name": "fleet", "http_sd_configs": [{"url": f"http://{registry}/v1/prometheus", **login}]},
        {"job_name": "registry", "static_configs": [{"targets": [registry]}], **login},
    ]
    config = tmp_path / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
    spawn(
        require("prometheus", "install Debian's prometheus"),
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address=127.0.0.1:{(port := free_port())}",
    ).wait_for_output("ready to receive")

    def services(query):
        return {
            each["metric"]["service"]
            for each in at(port)("GET", "/api/v1/query", query=query)["data"]["result"]
        }

    for query in ('up{job="fleet"} == 1', 'discovery_instances{status="UP"} == 1'):
        wait_until(lambda query=query: services(query) == ports.keys() - {"registry"}, 60, query)
