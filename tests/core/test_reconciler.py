import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from discovery import (
    ClosedError,
    Discovery,
    NotRegisteredError,
    Registration,
    RegistryUnavailableError,
    Status,
    ValidationError,
    reconciler,
)
from tests.core.manual import ManualBackend, record
from tests.support import await_until, wait_until

DOWN = RegistryUnavailableError("down")
ME = record(1)


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(reconciler, "RENEW_SECONDS", 0.02)
    return ManualBackend()


@pytest.fixture
def registry(backend):
    with Discovery(backend) as discovery:
        yield discovery.registry


def test_an_entry_that_is_gone_comes_back_whole(backend, registry):
    registry.register(me := ME.replace(metadata={"zone": "a"}))
    registry.set_status(me, Status.OUT_OF_SERVICE)
    backend.entries.clear()
    assert wait_until(lambda: backend.entries.get(me.key)) == me.replace(status=Status.OUT_OF_SERVICE)


@pytest.mark.parametrize("cause", ["reset", "time"])
def test_an_entry_that_differs_is_written_again(backend, monkeypatch, cause):
    monkeypatch.setattr(reconciler, "REWRITE_SECONDS", 0.05 if cause == "time" else 300)
    with Discovery(backend) as discovery:
        discovery.registry.register(ME)
        backend.entries[ME.key] = ME.replace(weight=9)
        if cause == "reset":
            backend.on_reset()
        wait_until(lambda: backend.entries[ME.key] == ME)


def test_a_register_that_raised_is_undone_even_if_it_landed(backend, registry):
    registry.register(ME)
    backend.error = DOWN
    with pytest.raises(RegistryUnavailableError):
        registry.register_all([changed := ME.replace(weight=2), new := record(2)])
    backend.entries = {changed.key: changed, new.key: new}
    backend.error = None
    wait_until(lambda: backend.entries == {ME.key: ME})


def test_a_failed_register_does_not_remove_a_persistent_entry_that_was_there(backend, registry):
    class Persistent(Registration, frozen=True, kw_only=True):
        ephemeral = False

    backend.holding(1).error = DOWN
    with pytest.raises(RegistryUnavailableError):
        registry.register(Persistent(service_id=ME.service_id, host=ME.host, port=ME.port))
    backend.error = None
    registry.close()
    assert backend.entries == {ME.key: ME}


def test_keep_trying_outlasts_an_outage(backend, registry):
    backend.error = DOWN
    with pytest.raises(RegistryUnavailableError):
        registry.register_all([ME], keep_trying=True)
    wait_until(lambda: registry.error)
    backend.error = None
    wait_until(lambda: registry.is_registered(ME) and not registry.error)
    assert backend.entries == {ME.key: ME}


def test_an_entry_is_not_registered_until_it_is_acknowledged(backend, registry):
    backend.may_write.clear()
    (thread := threading.Thread(target=registry.register, args=[ME])).start()
    backend.writing.wait(20)
    assert not registry.is_registered(ME)
    backend.may_write.set()
    thread.join()
    assert registry.is_registered(ME)


def test_a_deregistration_that_raised_still_happens(backend, registry):
    registry.register(ME)
    backend.error = DOWN
    with pytest.raises(RegistryUnavailableError):
        registry.deregister(ME)
    backend.error = None
    wait_until(lambda: not backend.entries)


def test_a_write_in_flight_does_not_revive_a_deregistered_instance(backend, registry):
    registry.register(ME)
    backend.writing.clear()
    backend.may_write.clear()
    backend.on_reset()
    backend.writing.wait(20)
    (thread := threading.Thread(target=registry.deregister, args=[ME])).start()
    wait_until(lambda: ME.key in registry._leaving)
    backend.may_write.set()
    thread.join()
    assert not backend.entries


def test_a_write_that_waited_for_one_that_failed_does_not_try_too(backend, registry):
    registry.register(ME)
    backend.writing.clear()
    backend.may_write.clear()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(registry.register, ME)
        backend.writing.wait(20)
        second = pool.submit(registry.deregister, ME)
        wait_until(lambda: registry._released._waiters)
        backend.error = DOWN
        backend.may_write.set()
    assert first.exception() is DOWN
    assert "not answering" in str(second.exception())


async def test_async_calls_that_wait_leave_the_loops_own_executor_free(backend, registry):
    backend.may_write.clear()
    calls = asyncio.gather(*(registry.aregister(record(port)) for port in range(1, 101)))
    await await_until(lambda: len(registry._claimed) == 100)
    assert await asyncio.to_thread(len, backend.entries) == 0
    backend.may_write.set()
    await calls
    assert len(backend.entries) == 100
    assert not [thread for thread in threading.enumerate() if thread.name == "discovery-async"]


def test_the_owners_status_ends_with_deregistration(backend, registry):
    registry.register(ME)
    registry.set_status(ME, "OUT_OF_SERVICE")
    registry.deregister(ME)
    with pytest.raises(NotRegisteredError):
        registry.set_status(ME, Status.UP)
    registry.register(ME)
    assert registry.get_status(ME) is Status.UP


def test_a_refused_record_keeps_no_other_out(backend, registry):
    registry.register_all([ME, other := record(2)])
    register = backend.register

    def refuse_one(registration):
        if registration == ME:
            raise ValidationError("no")
        register(registration)

    backend.register, backend.entries = refuse_one, {}
    wait_until(lambda: backend.entries == {other.key: other})


def test_a_batch_with_a_bad_member_writes_nothing(backend, registry):
    with pytest.raises(ValidationError):
        registry.register_all([ME, {"service_id": "orders"}])
    assert not backend.entries
    for call in (
        registry.deregister,
        registry.get_status,
        lambda wrong: registry.set_status(wrong, Status.UP),
    ):
        with pytest.raises(ValidationError, match="Registration"):
            call("orders")


def test_closing_deregisters_and_refuses_more(backend, registry):
    registry.register(ME)
    registry.close()
    assert not backend.entries
    with pytest.raises(ClosedError):
        registry.register(ME)
