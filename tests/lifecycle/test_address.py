"""The advertised address, on hosts whose networks the tests make."""

import socket

import pytest

from discovery import ConfigurationError, Discovery, config
from discovery.lifecycle.address import choose_address
from tests.support.namespaces import Lan, Namespace

LOCAL = "consul://127.0.0.1:8500"
REMOTE = "native://10.77.0.200"
BEHIND_THE_VPN = "native://10.8.0.200"


@pytest.fixture(scope="module")
def host():
    with Lan() as lan:
        host = lan.host()
        for name, address in [("docker0", "172.17.0.1/16"), ("tun0", "10.8.0.2/24")]:
            host.ip("link", "add", name, "up", "type", "bridge")
            host.ip("link", "add", f"{name}-a", "up", "master", name, "type", "veth", "peer", f"{name}-b")
            host.ip("link", "set", f"{name}-b", "up")
            host.ip("address", "add", address, "dev", name)
        host.ip("address", "add", "fd00::7/64", "dev", "eth0", "nodad")
        yield host


def choose(host, url, bound=(), **settings):
    with host.entered():
        return choose_address(config.load({"url": url, **settings}).settings, bound)


@pytest.mark.parametrize(
    ("url", "bound", "settings", "expected", "reason"),
    [
        (REMOTE, ["172.17.0.1"], {}, "172.17.0.1", "bound"),
        (REMOTE, ["127.0.0.1", "10.77.0.1"], {}, "10.77.0.1", "bound"),
        (REMOTE, ["0.0.0.0"], {}, "10.77.0.1", "routes to the registry"),
        (BEHIND_THE_VPN, ["0.0.0.0"], {}, "10.8.0.2", "routes to the registry"),
        ([LOCAL, BEHIND_THE_VPN], [], {}, "10.8.0.2", "routes to the registry"),
        (LOCAL, ["0.0.0.0"], {}, "10.77.0.1", "default route"),
        ("native://127.0.1.1", [], {}, "10.77.0.1", "default route"),
        ("mdns://", [], {}, "10.77.0.1", "default route"),
        (LOCAL, ["127.0.0.1"], {}, "127.0.0.1", "on this machine"),
        ("mdns://127.0.0.1", ["127.0.0.1"], {}, "127.0.0.1", "on this machine"),
        ("native://localhost", ["::1"], {}, "::1", "on this machine"),
        ("native://[fd00::1]", [], {}, "fd00::7", "routes to the registry"),
        ("native://[fd00::1]", ["0.0.0.0"], {}, "10.77.0.1", "default route"),
        (REMOTE, ["::"], {}, "fd00::7", "eth0"),
        (REMOTE, [], {"advertise_interface": "tun0"}, "10.8.0.2", "advertise_interface"),
        (REMOTE, [], {"advertise_network": "172.16.0.0/12"}, "172.17.0.1", "advertise_network"),
        (REMOTE, ["127.0.0.1"], {"advertise_host": "127.0.0.1"}, "127.0.0.1", "advertise_host"),
    ],
)
def test_the_choice_and_its_reason(host, url, bound, settings, expected, reason):
    choice = choose(host, url, bound, **settings)
    assert choice.host == expected
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("url", "bound", "settings", "message"),
    [
        (REMOTE, ["127.0.0.1"], {}, "loopback.*DISCOVERY_ADVERTISE_HOST"),
        ([LOCAL, REMOTE], ["127.0.1.1"], {}, "loopback.*DISCOVERY_ADVERTISE_HOST"),
        ("mdns://", ["::1"], {}, "loopback.*DISCOVERY_ADVERTISE_HOST"),
        (REMOTE, [], {"advertise_host": "0.0.0.0"}, "advertise_host"),
        (REMOTE, [], {"advertise_interface": "eth9"}, r"advertise_interface 'eth9'.*10.77.0.1 \(eth0\)"),
        (REMOTE, ["10.77.0.1"], {"advertise_interface": "tun0"}, "advertise_interface 'tun0'"),
        (REMOTE, [], {"advertise_network": "ten"}, "advertise_network"),
    ],
)
def test_an_address_that_callers_could_not_use_is_refused(host, url, bound, settings, message):
    with pytest.raises(ConfigurationError, match=message):
        choose(host, url, bound, **settings)


def test_a_registry_that_has_no_name_yet_counts_as_remote(host, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert choose(host, "native://registry", ["0.0.0.0"]).host == "10.77.0.1"
    with pytest.raises(ConfigurationError, match="loopback"):
        choose(host, "native://registry", ["127.0.0.1"])


@pytest.mark.parametrize("url", ["consul://", ["memory://", "consul://"]])
def test_a_registry_named_only_by_its_own_variable_counts_as_remote(host, monkeypatch, url):
    monkeypatch.setenv("CONSUL_HTTP_ADDR", "10.77.0.200:8500")
    with host.entered(), Discovery(url) as discovery, pytest.raises(ConfigurationError, match="loopback"):
        choose_address(discovery.settings, ["127.0.0.1"], discovery.backend)


def test_loopback_is_chosen_for_a_wildcard_only_when_there_is_no_other():
    with Namespace() as alone:
        assert choose(alone, LOCAL, ["0.0.0.0"]).host == "127.0.0.1"
        with pytest.raises(ConfigurationError, match="no other address"):
            choose(alone, REMOTE, ["0.0.0.0"])
