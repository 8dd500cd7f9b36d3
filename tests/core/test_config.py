import logging
import subprocess
import sys

import pytest

from discovery import ConfigurationError, Discovery, Registration, Settings, config
from discovery.url import RegistryUrl, mask


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "discovery.toml"


def test_the_strongest_source_wins_and_tables_merge(file, monkeypatch):
    file.write_text(
        'name = "file"\nweight = 2\ndrain = 9\ntimeout = 9\n[metadata]\nzone = "a"\nversion = 1\n'
    )
    monkeypatch.setenv("DISCOVERY_NAME", "variable")
    monkeypatch.setenv("DISCOVERY_WEIGHT", "4")
    monkeypatch.setenv("DISCOVERY_METADATA", "version=2, team = shop")
    framework = {"DISCOVERY_WEIGHT": 3, "DISCOVERY_DRAIN": 5, "SECRET_KEY": "x", 7: "not a name"}
    settings, origins = config.load({"name": "argument", "url": None}, framework)
    assert (settings.name, settings.weight, settings.drain, settings.timeout) == ("argument", 4, 5, 9)
    assert settings.metadata == {"zone": "a", "version": "2", "team": "shop"}
    assert origins["weight"] == "the environment variable DISCOVERY_WEIGHT"
    assert "url" not in origins


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("ENABLED", "False", False),
        ("ENABLED", "off", False),
        ("ENABLED", "0", False),
        ("ENABLED", "", True),
        ("DRAIN", " 0.5\r\n", 0.5),
        ("TOKEN", "12345", "12345"),
        ("TOKEN", "null", "null"),
        ("METADATA", '{"a": 1, "b": "x,y"}', {"a": "1", "b": "x,y"}),
        ("URL", "zookeeper://a:1,b:2, consul://c", ("zookeeper://a:1,b:2", "consul://c")),
        ("PLAIN_HOSTS", "db, cache,", ("db", "cache")),
        ("SERVICES", '{"orders": {"retries": "0"}}', {"orders": {"retries": 0}}),
    ],
)
def test_variables_take_their_settings_type(monkeypatch, name, text, expected):
    monkeypatch.setenv(f"DISCOVERY_{name}", text)
    assert getattr(config.load().settings, name.lower()) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("DISCOVERY_ULR", "x", "DISCOVERY_ULR; did you mean DISCOVERY_URL"),
        ("DISCOVERY_NAMESPACES", "x", "did you mean DISCOVERY_NAMESPACE"),
        ("DISCOVERY_ADVERTIZE_PORT", "80", "did you mean DISCOVERY_ADVERTISE_PORT"),
        ("DISCOVERY_DRAIN", "2s", "'drain' in the environment variable DISCOVERY_DRAIN"),
        ("DISCOVERY_DRAIN", "nan", "DISCOVERY_DRAIN"),
        ("DISCOVERY_ADVERTISE_PORT", "70000", "DISCOVERY_ADVERTISE_PORT.*65535"),
        ("DISCOVERY_METADATA", "zone", "DISCOVERY_METADATA.*key=value"),
        ("DISCOVERY_URL", "redis://h", "DISCOVERY_URL.*'redis'.*native"),
        ("DISCOVERY_URL", "localhost:7750", "DISCOVERY_URL.*scheme"),
        ("DISCOVERY_URL", "native://h:99999", "DISCOVERY_URL.*65535"),
        ("DISCOVERY_CONFIG", "absent.toml", "absent.toml"),
    ],
)
def test_a_mistake_is_named_with_its_source(monkeypatch, name, text, message):
    monkeypatch.setenv(name, text)
    with pytest.raises(ConfigurationError, match=message):
        Discovery()


def test_a_mistake_in_the_file_or_the_arguments(file):
    with pytest.raises(ConfigurationError, match=r"'retrys' in the argument.*retries"):
        Discovery(retrys=1)
    file.write_text("[services.orders]\nretrys = 1\n")
    with pytest.raises(ConfigurationError, match=r"discovery\.toml.*'orders'.*retrys"):
        Discovery()


def test_other_programs_variables_do_no_harm(monkeypatch, caplog):
    for name in (
        "PORT",
        "PORT_7750_TCP_ADDR",
        "SERVICE_HOST",
        "SERVICE_PORT_HTTP",
        "UI_SERVICE_HOST",
        "SEED_HOSTS",
    ):
        monkeypatch.setenv(f"DISCOVERY_{name}", "tcp://10.0.0.1:7750")
    with caplog.at_level(logging.WARNING):
        assert config.load().origins.keys() == {"cache_dir"}
    assert [record.getMessage().split()[-1] for record in caplog.records] == ["DISCOVERY_SEED_HOSTS"]


def test_a_file_as_windows_saves_it(file):
    file.write_bytes(
        b'\xef\xbb\xbf\r\nname = "orders"\r\n\r\n[metadata]\r\ncity = "Z\xc3\xbcrich"\r\napp.version = 2'
    )
    settings = config.load().settings
    assert (settings.name, settings.metadata) == ("orders", {"city": "Zürich", "app.version": "2"})
    file.write_text('name = "orders"', encoding="utf-16")
    with pytest.raises(ConfigurationError, match="not UTF-8"):
        config.load()
    file.write_text("\nname = orders")
    with pytest.raises(ConfigurationError, match="line 2"):
        config.load()


def test_a_url_holds_hosts_login_and_options():
    text = "Consul+TLS://me:p%40ss%25@w@a:1,[::1]:2,b/base/?token=a+b%26c&dc=east"
    url = RegistryUrl.parse(text, Settings(token="global", namespace="staging"))
    assert (url.scheme, url.tls, url.path, url.namespace) == ("consul", True, "/base", "staging")
    assert url.addresses(9) == [("a", 1), ("::1", 2), ("b", 9)]
    assert (url.username, url.password, url.token, url.options) == ("me", "p@ss%@w", "a+b&c", {"dc": "east"})
    assert str(url) == "consul+tls://a:1,[::1]:2,b/base"


def test_a_password_outside_the_url_is_taken_as_it_is():
    assert RegistryUrl.parse("eureka://me@h", Settings(password="50%25")).password == "50%25"


@pytest.mark.parametrize(
    "url",
    [
        "memory://me:hunter2@h",
        "memory://me:hunter2/x@h",
        "memory://me:12?hunter2@h",
        "memory://me:hunter2#@h",
        "memory://h:x?token=hunter2",
        "memory://h?tokn=hunter2",
        "me:hunter2@h",
    ],
)
def test_secrets_stay_out_of_errors_and_reprs(url):
    try:
        with Discovery(url, token="hunter2", password="hunter2") as discovery:
            shown = (
                f"{discovery} {discovery.settings} {discovery.backend.url!r} {discovery.client.description}"
            )
    except ConfigurationError as error:
        shown = str(error)
    assert "hunter2" not in shown + mask(url)


def test_a_missing_library_names_the_extra():
    code = "import sys, discovery; sys.modules['kazoo'] = None; discovery.Discovery('zookeeper://h')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "install the extra discovery-commons[zookeeper]" in result.stderr


@pytest.mark.parametrize("extra", ["flask", "fastapi", "django", "httpx", "httpx2"])
def test_a_missing_framework_names_the_extra(extra):
    code = f"import sys; sys.modules['{extra}'] = None; import discovery.integrations.{extra}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"install the extra discovery-commons[{extra}]" in result.stderr


def test_importing_and_creating_start_nothing():
    code = """
import logging, sys, threading
opened = []
sys.addaudithook(lambda event, args: event == "socket.connect" and opened.append(args))
import discovery
assert not {"asyncio", "aiohttp", "requests", "psutil"} & sys.modules.keys()
discovery.Discovery()
assert threading.active_count() == 1 and not opened and not logging.root.handlers
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_disabled_reaches_no_registry():
    with Discovery("nonsense://", enabled=False) as discovery:
        discovery.registry.register(Registration(service_id="orders", host="h", port=1))
        assert not discovery.client.get_instances("orders")
