"""mDNS runs only in network namespaces: each test's own thread is on one host of a private switch."""

import signal
import socket
import sys
from unittest.mock import Mock

import pytest
from zeroconf import ServiceInfo, Zeroconf

from discovery import ConfigurationError, Discovery, Registration, RegistryUnavailableError, ValidationError
from discovery.backends.mdns import directory, records, station
from discovery.testing.contract import BackendContract
from tests.support import wait_until
from tests.support.namespaces import Lan, Namespace

PROVIDER = """
import sys, time
from discovery import Discovery, Registration

Discovery("mdns://").registry.register(Registration(service_id=sys.argv[1], host=sys.argv[2], port=8001))
print("registered")
time.sleep(120)
"""


@pytest.fixture(scope="module")
def lan():
    with Lan() as lan:
        lan.host(), lan.host()
        yield lan


@pytest.fixture(autouse=True)
def here(lan):
    with lan.hosts[0].entered() as host:
        yield host


@pytest.fixture
def there(lan):
    return lan.hosts[1]


@pytest.fixture
def impatient(monkeypatch):
    """For tests that wait for what they expect, and so need no complete first list."""
    monkeypatch.setattr(station, "SETTLE_SECONDS", 0.05)


def hosts(discovery, name):
    return {instance.host for instance in discovery.client.get_instances(name)}


@pytest.mark.usefixtures("impatient")
class TestBetweenTwoHosts(BackendContract):
    stores_drains = False

    @pytest.fixture
    def url(self):
        return "mdns://"

    @pytest.fixture
    def provider(self, connect, there):
        with there.entered():
            provider = connect()
            provider.backend.watch_services(Mock())()  # its thread and sockets start now, and stay there
        return provider


def test_the_first_list_is_complete_and_a_dead_host_is_gone_within_15_s(lan, there, name):
    doomed = lan.host()
    for host in (there, doomed):
        host.spawn(sys.executable, "-c", PROVIDER, name, host.address).wait_for_output("registered")
    seen = []
    with Discovery("mdns://") as caller:
        assert hosts(caller, name) == {there.address, doomed.address}
        caller.client.subscribe(name, seen.append)
        doomed.unplug()
        wait_until(lambda: hosts(caller, name) == {there.address}, 15)
        doomed.plug_in()
        wait_until(lambda: seen and seen[-1].revision > 1 and len(seen[-1].instances) == 2)
    assert [len(snapshot.instances) for snapshot in seen] == [2, 1, 2]


def test_exiting_says_goodbye(there, name, impatient):
    with Discovery("mdns://") as caller:
        provider = there.spawn(sys.executable, "-c", PROVIDER, name, there.address)
        provider.wait_for_output("registered")
        wait_until(lambda: hosts(caller, name))
        provider.signal(signal.SIGINT)
        provider.wait()
        wait_until(lambda: not hosts(caller, name), 3)


def test_it_works_under_gevent(there, name, impatient):
    code = f"from gevent import monkey; monkey.patch_all()\n{PROVIDER}"
    with Discovery("mdns://") as caller, there.spawn(sys.executable, "-c", code, name, there.address):
        wait_until(lambda: hosts(caller, name), 60)


def test_the_largest_record_crosses_the_network(there, impatient):
    me = Registration(
        service_id="group@@" + "x" * 248,
        instance_id="é" * 1000,
        host="::1",
        port=1,
        metadata={"k": "v" * 5500},
    )
    with Discovery("mdns://") as caller, Discovery("mdns://") as provider:
        with there.entered():
            provider.registry.register(me)
        with pytest.raises(ValidationError, match="metadata"):
            provider.registry.register(me.replace(metadata={"k": "v" * 6000}))
        assert wait_until(lambda: caller.client.get_instances(me.service_id)) == (me.to_instance(),)


def test_other_tools_entries_are_read_and_broken_ones_skipped(there, name, impatient, caplog):
    def publish(label, **properties):
        info = ServiceInfo(
            records.TYPE,
            f"{label}.{records.TYPE}",
            port=8001,
            properties=properties,
            server=f"{label}.local.",
            addresses=[socket.inet_aton(there.address)],
        )
        other.register_service(info, cooperating_responders=True)
        return info

    with there.entered():
        other = Zeroconf()
    with other, Discovery("mdns://") as caller:
        assert not hosts(caller, name)
        publish("nameless")
        publish("garbled", revision="1", **{"0": "{"})
        deep = '{"x":' + "[" * 1500
        publish("nested", revision="1", **{str(n): deep[n * 250 : (n + 1) * 250] for n in range(7)})
        good = publish("printer", name=name, zone="a")
        (instance,) = wait_until(lambda: caller.client.get_instances(name))
        assert (instance.instance_id, instance.address) == ("printer", f"{there.address}:8001")
        assert instance.metadata == {"zone": "a"}
        assert all(f"record '{label}." in caplog.text for label in ("nameless", "garbled", "nested"))
        other.unregister_service(good)
        wait_until(lambda: not hosts(caller, name), 3)


def test_other_tools_can_browse_our_entries(there, name):
    me = Registration(service_id=name, host=there.address, port=8001)
    with Discovery("mdns://") as provider, Zeroconf() as other:
        with there.entered():
            provider.registry.register(me)
        info = other.get_service_info(records.TYPE, records.record_name(me, "public"), 10_000)
    assert (info.parsed_addresses(), info.port) == ([there.address], 8001)


def test_an_entry_is_announced_only_on_the_chosen_interface(here, there, name):
    me = Registration(service_id=name, host=there.address, port=8001)
    with (
        Discovery(f"mdns://{there.address}") as public,
        Discovery("mdns://127.0.0.1") as private,
        Discovery(f"mdns://{here.address}") as caller,
    ):
        with there.entered():
            public.registry.register(me)
            private.registry.register(me.replace(host="127.0.0.1"))
        assert wait_until(lambda: hosts(caller, name)) == {there.address}


def test_an_address_of_no_interface_is_an_error():
    with (
        Discovery("mdns://10.77.0.250") as lost,
        pytest.raises(RegistryUnavailableError, match="cannot join"),
    ):
        lost.client.get_services()


def test_a_machine_with_only_loopback_finds_its_own_services(name):
    with Namespace() as alone, alone.entered(), Discovery("mdns://") as one, Discovery("mdns://") as other:
        one.registry.register(Registration(service_id=name, host="127.0.0.1", port=8001))
        assert hosts(other, name) == {"127.0.0.1"}


@pytest.mark.parametrize("url", ["mdns://printer", "mdns://10.77.0.1:5353", "mdns+tls://", "mdns://?ttl=1"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(ConfigurationError):
        Discovery(url)


class TestDirectory:
    me = Registration(service_id="orders", host="10.0.0.1", port=8001).to_instance()

    def heard(self, revision, **changes):
        return records.Announcement(self.me.replace(**changes), "public", revision)

    def test_a_late_answer_undoes_neither_a_change_nor_a_goodbye(self):
        known = directory.Directory()
        known.hear("a", self.heard(2, weight=2), 0)
        known.hear("a", self.heard(1), 0)
        known.hear_goodbye("a", 1, 0)
        assert known.services["orders"][self.me.instance_id].weight == 2
        known.hear_goodbye("a", 2, 0)
        known.hear("a", self.heard(2), 1)
        assert not known.services
        known.hear("a", self.heard(3), 1)
        assert known.services

    def test_a_process_that_slept_asks_before_it_drops_anyone(self):
        known = directory.Directory()
        known.hear("a", self.heard(1), 0)
        assert known.tick(3600)
        assert not known.tick(3601)
        assert known.services

    def test_another_process_question_spares_ours(self):
        known = directory.Directory()
        for now in range(0, 60, 3):
            known.hear("a", self.heard(1), now)
            assert not known.tick(now + 2.9)
