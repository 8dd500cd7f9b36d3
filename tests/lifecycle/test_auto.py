"""The lifecycle with no framework."""

import asyncio
import signal
import socket
import threading
import time

import pytest

from discovery import Discovery, Registration, RegistryUnavailableError, Status
from discovery.lifecycle import AbstractAutoServiceRegistration, AutoServiceRegistration, State
from tests.support import await_until, free_port, wait_until
from tests.support.registries.native import Server

STEPS = [
    f"Instance{step}Event" for step in ("PreRegistered", "Registered", "PreDeregistered", "Deregistered")
]


@pytest.fixture
def url(name):
    return f"memory://{name}"


@pytest.fixture
def listed(url):
    with Discovery(url) as reader:
        yield lambda name="orders": list(reader.backend.get_instances(name))


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_it_can_be_started_and_stopped_again_and_leaves_nothing_behind(url, listed, port):
    before, handler, heard = set(threading.enumerate()), signal.getsignal(signal.SIGTERM), []

    def listen(event):
        heard.append((type(event).__name__, len(listed()), len(listed("orders-management"))))

    auto = AutoServiceRegistration(url=url, name="orders", port=port, management_port=9, listeners=[listen])
    for _ in range(2):
        with auto:
            auto.start()
            assert (auto.state, auto.running, auto.registration.port) == (State.RUNNING, True, port)
            assert auto.discovery.registration == auto.registration
        auto.stop()
        assert (auto.state, auto.registration, auto.discovery.closed) == (State.STOPPED, None, True)
    assert heard == 2 * list(zip(STEPS, (0, 1, 1, 0), (0, 1, 1, 0), strict=True))
    assert signal.getsignal(signal.SIGTERM) == handler
    wait_until(lambda: set(threading.enumerate()) <= before, 2)


def test_it_waits_for_the_port(url, listed):
    port = free_port()
    with AutoServiceRegistration(url=url, name="orders", port=port) as auto:
        assert (auto.state, listed()) == (State.STARTING, [])
        with socket.create_server(("127.0.0.1", port)):
            assert [each.address for each in wait_until(listed)] == [f"127.0.0.1:{port}"]


def test_it_says_so_when_no_port_appears(url, monkeypatch, caplog):
    monkeypatch.setattr("discovery.lifecycle.run.NO_PORT_SECONDS", 0)
    with AutoServiceRegistration(url=url, name="orders", port=free_port()) as auto:
        assert "DISCOVERY_ADVERTISE_PORT" in str(wait_until(lambda: auto.error))
    assert caplog.text.count("is not registered") == 1


def test_a_subclass_says_what_to_register_and_a_given_discovery_stays_open(url, listed):
    class Fixed(AbstractAutoServiceRegistration):
        def get_registration(self):
            return Registration(service_id="orders", host="10.0.0.1", port=80, instance_id="one")

    with Discovery(url) as discovery:
        with Fixed(discovery, management_port=81):
            assert [each.instance_id for each in listed() + listed("orders-management")] == [
                "one",
                "one-management",
            ]
        assert (listed(), discovery.closed) == ([], False)


def test_a_failing_listener_harms_no_other(url, listed, port, caplog):
    def change(event):
        event.registration = event.registration.replace(metadata={"zone": "a"})

    with AutoServiceRegistration(url=url, name="orders", port=port, listeners=[lambda _: 1 / 0, change]):
        assert [each.metadata for each in listed()] == [{"zone": "a"}]
    assert (listed(), caplog.text.count("a listener failed")) == ([], 4)


def test_stop_serves_on_for_the_drain_after_deregistering(url, port):
    times = []
    listeners = [lambda _: times.append(time.monotonic())]
    with AutoServiceRegistration(url=url, name="orders", port=port, drain=0.3, listeners=listeners):
        pass
    assert time.monotonic() - times[2] >= 0.3


@pytest.mark.parametrize("switch", ["enabled", "auto_register"])
def test_switched_off_it_registers_nothing_and_needs_no_name(url, listed, port, switch):
    with AutoServiceRegistration(url=url, port=port, **{switch: False}) as auto:
        assert (auto.running, list(auto.discovery.client.get_services())) == (False, [])


def test_health_and_the_owners_status_do_not_undo_each_other(url, listed, port):
    healthy = threading.Event()
    healthy.set()
    with AutoServiceRegistration(
        url=url, name="orders", port=port, health=healthy.is_set, health_interval=0.01
    ) as auto:
        healthy.clear()
        wait_until(lambda: listed()[0].status is Status.DOWN)
        auto.discovery.registry.set_status(auto.registration, Status.UP)
        assert listed()[0].status is Status.DOWN
        auto.discovery.registry.set_status(auto.registration, Status.OUT_OF_SERVICE)
        healthy.set()
        time.sleep(0.1)
        assert listed()[0].status is Status.OUT_OF_SERVICE
        auto.discovery.registry.set_status(auto.registration, Status.UP)
        wait_until(lambda: listed()[0].status is Status.UP)


async def test_coroutine_checks_and_listeners_run_on_the_apps_loop(url, listed, port):
    loops, ready = set(), asyncio.Event()

    async def note(_=None):
        loops.add(asyncio.get_running_loop())

    async def check():
        await note()
        await ready.wait()

    quick = {"health_interval": 0.01, "health_timeout": 0.2}
    async with AutoServiceRegistration(
        url=url, name="orders", port=port, health=check, listeners=[note], **quick
    ):
        assert listed() == []
        ready.set()
        await await_until(listed)
        ready.clear()
        await await_until(lambda: listed()[0].status is Status.DOWN)
    assert (listed(), loops) == ([], {asyncio.get_running_loop()})


def test_with_a_frozen_registry_it_stops_within_5_seconds_and_leaves_no_thread(port):
    before = set(threading.enumerate())
    with Server() as server:
        with AutoServiceRegistration(url=server.url, name="orders", port=port) as auto:
            wait_until(lambda: auto.registration)
            server.freeze()
            started = time.monotonic()
        wait_until(lambda: set(threading.enumerate()) <= before)
        assert time.monotonic() - started < 5


def test_fail_fast_raises_from_start(port):
    auto = AutoServiceRegistration(
        url=f"native://127.0.0.1:{free_port()}", name="orders", port=port, fail_fast=True
    )
    with pytest.raises(RegistryUnavailableError):
        auto.start()
    assert not auto.running


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "DISCOVERY_NAME"),
        ({"name": "two words"}, "service_id"),
        ({"name": "a", "port": 0}, "port"),
        ({"name": "a", "management_port": 70000}, "management_port"),
        ({"name": "a", "listeners": ["print"]}, "listeners"),
        ({"name": "a", "health": "/health"}, "health"),
        ({"name": "a", "advertise_host": "http://a"}, "host"),
        ({"name": "a", "drian": 1}, "did you mean drain"),
    ],
)
def test_bad_arguments_are_refused_at_once(url, arguments, message):
    with pytest.raises(ValueError, match=message):
        AutoServiceRegistration(url=url, **arguments)


def test_the_base_class_is_abstract():
    with pytest.raises(TypeError, match="abstract"):
        AbstractAutoServiceRegistration()
