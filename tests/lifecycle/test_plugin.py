"""The fixture for users' own tests, used as docs/testing.md shows."""

import re
import sys
from pathlib import Path

import flask

from discovery import Discovery, Registration, get_default
from discovery.integrations.flask import enable_discovery
from discovery.lifecycle.defaults import substitute
from tests.support import free_port

PAGE = Path(__file__).parents[2] / "docs" / "testing.md"


def test_the_examples_pass_with_no_registry_and_no_disk_cache(tmp_path, spawn):
    for file, code in re.findall(r'```python title="(.+?)"\n(.*?)```', PAGE.read_text(), re.DOTALL):
        (tmp_path / file).write_text(code)
    env = {"DISCOVERY_URL": f"native://127.0.0.1:{free_port()}", "DISCOVERY_CACHE_DIR": tmp_path / "cache"}
    run = spawn(sys.executable, "-m", "pytest", "-q", cwd=tmp_path, env=env)
    assert (run.wait(120), "3 passed" in run.output, (tmp_path / "cache").exists()) == (0, True, False)


def test_it_wins_over_an_app_made_during_the_test(memory_discovery):
    own = enable_discovery(flask.Flask("test"), name="shop", url=f"native://127.0.0.1:{free_port()}")
    memory_discovery.registry.register(Registration(service_id="orders", host="orders.test", port=80))
    assert get_default() is memory_discovery
    assert own.choose("orders").host == "orders.test"


def test_apps_get_their_own_back_afterwards():
    before = enable_discovery(flask.Flask("test"), name="before", url="memory://own")
    with Discovery("memory://substitute") as memory, substitute(memory):
        during = enable_discovery(flask.Flask("test"), name="during", url="memory://own")
        assert before.client is during.client is memory.client
    assert [(each.settings.name, each.closed) for each in (before, during)] == [
        ("before", False),
        ("during", False),
    ]
    assert get_default() is during
