"""The manual's code runs, and its links and lists are whole."""

import http.server
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import requests

from discovery import Discovery, Settings
from tests.support import BIN, free_port, wait_until
from tests.support.registries import real_registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

SET_UP = """
import discovery as _sdk
_sdk.Discovery().registry.register(_sdk.Registration(service_id="orders", host="127.0.0.1", port={}))
"""


def blocks(page, titled):
    """A block with a title is one file of something larger; the others together are a script."""
    found = re.findall(r"^```python([^\n]*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [code for title, code in found if bool(title) == titled]


def run(*arguments, cwd):
    environment = {**os.environ, "DISCOVERY_URL": "memory://", "PYTHONPATH": str(cwd)}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Orders(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    do_GET = do_POST = do_PUT = do_DELETE = answer


@pytest.fixture(scope="module")
def orders_port():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Orders) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port
        server.shutdown()


@each_page
def test_the_code_runs(page, orders_port, tmp_path):
    for code in blocks(page, titled=True):
        compile(code, page.name, "exec")
    if script := blocks(page, titled=False):
        (tmp_path / "page.py").write_text("\n".join([SET_UP.format(orders_port), *script]))
        run("page.py", cwd=tmp_path)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_setting_is_described():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("configuration.md", "load-balancing.md"))
    assert [name for name in Settings.__struct_fields__ if f"`{name}`" not in text] == []


def test_the_example_backend_plugs_in_and_passes_the_contract(tmp_path):
    page = ROOT / "docs" / "writing-a-backend.md"
    (tmp_path / "my_package.py").write_text(*blocks(page, titled=False))
    (tmp_path / "test_folder.py").write_text(*blocks(page, titled=True))
    (info := tmp_path / "my_package-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-package\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[discovery.backends]\nfolder = my_package:FolderBackend\n")
    assert " passed" in run("-m", "pytest", "-q", "--basetemp", tmp_path / "run", cwd=tmp_path)


def test_getting_started_works_as_written(spawn, tmp_path):
    orders, shop = blocks(ROOT / "docs" / "getting-started.md", titled=True)
    (tmp_path / "orders.py").write_text(orders)
    (tmp_path / "shop.py").write_text(shop)
    with real_registry("native") as server, Discovery(server.url) as observer:
        options = {"cwd": tmp_path, "env": {"DISCOVERY_URL": server.url}}
        spawn(BIN / "uvicorn", "orders:app", "--port", free_port(), **options)
        spawn(BIN / "gunicorn", "shop:app", "--bind", f"127.0.0.1:{free_port()}", "--workers", 2, **options)
        wait_until(lambda: observer.client.get_services() == ["orders", "shop"], 60)
        assert requests.get(observer.choose("shop").uri).json() == {"number": 7, "price": 12}
