"""The wheel holds one top-level package, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = ("discovery", "backends", "integrations")

CHECK = """
import sys, discovery, discovery.backends.native, discovery.integrations.flask
assert all(module.__file__.startswith(sys.argv[1]) for name, module in sys.modules.items()
           if name.partition(".")[0] == "discovery")
with discovery.Discovery("memory://") as d:
    d.registry.register(discovery.Registration(service_id="orders", host="h", port=1))
    print(d.choose("orders").uri)
"""


def test_the_wheel(tmp_path):
    source, site, app = tmp_path / "source", tmp_path / "site", tmp_path / "app"
    for name in SOURCES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {
        str(path.relative_to(source) if name == "discovery" else "discovery" / path.relative_to(source))
        for name in SOURCES
        for path in (source / name).rglob("*")
        if path.is_file()
    }
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
        wheel.extractall(site)

    app.mkdir()
    for name in ("backends", "integrations"):  # an app's own modules of these names are left alone
        (app / f"{name}.py").write_text("raise SystemExit('imported the wrong module')")
    environment = {**os.environ, "PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", CHECK, site], cwd=app, env=environment, text=True)
    assert output == "http://h:1\n"
