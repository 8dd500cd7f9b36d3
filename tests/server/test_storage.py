import asyncio
import contextlib
import itertools
import random
import resource
import sqlite3
import sys
import threading

import pytest
import requests

from discovery.server import history
from discovery.server.access import SERVER
from discovery.server.database import Database
from discovery.server.sqlite import SqliteStore
from discovery.server.state import Registry
from discovery.server.store import ConflictError
from tests.server.support import Http, Socket, path, record
from tests.support.registries.native import Server

SERVE = (sys.executable, "-m", "discovery", "serve", "--port", 0)


def govern(http, number):
    name = f"s{number}"
    http("POST", path(name) + "/instances", record(name, 1))
    http("POST", path(name, "1", "approve"))
    yield lambda: http.statuses(name)["1"] != "PENDING"
    http("PUT", path(name, "1", "weight"), {"weight": number})
    yield lambda: http("GET", path(name) + "/instances", all="true")[0]["weight"] == number
    http("POST", path(name, "1", "drain"))
    yield lambda: http.statuses(name) == {"1": "OUT_OF_SERVICE"}
    http("PUT", path(name) + "/strategy", {"strategy": "random"})
    yield lambda: http("GET", path(name))["policy"]["strategy"] == "random"
    http("PUT", path(name) + "/splits", split := {"key": "v", "value": "2", "percent": 5})
    yield lambda: http("GET", path(name))["policy"]["splits"] == [split]


def test_what_was_acknowledged_survives_kills_at_random_moments():
    moments, numbers, acknowledged = random.Random(6), itertools.count(), []
    with Server("--review") as server:
        http = Http(server)
        for _ in range(5):
            killer = threading.Timer(moments.uniform(0, 0.2), server.process.popen.kill)
            acknowledged.extend(govern(http, next(numbers)))
            killer.start()
            with contextlib.suppress(requests.RequestException):
                while True:
                    for holds in govern(http, next(numbers)):
                        acknowledged.append(holds)
            server.kill()
            server.start()
        with Socket(server) as provider:
            provider.do("publish", instances=[record(f"s{number}", 1) for number in range(next(numbers))])
            assert all(holds() for holds in acknowledged)


def test_an_export_moves_everything_to_another_server(server, http, name):
    http("POST", path(name) + "/instances", record(name, 1, persistent=True))
    http("POST", path(name, "1", "drain"))
    http("PUT", path(name) + "/strategy", {"strategy": "random"})
    export = http("GET", "/v1/export")
    with Server() as other:
        there = Http(other)
        for row, named in [
            ({"table": "override", "key": ["public", name, "1"], "value": {"weight": -1}}, "weight"),
            ({"table": "override", "key": ["public"], "value": {}}, "key"),
            ({"table": "plans", "key": [], "value": {}}, "plans"),
            ({"table": "token", "key": ["0"], "value": {"name": "a", "role": "read"}}, "admin"),
        ]:
            response = there.send("POST", "/v1/import", export | {"rows": [*export["rows"], row]})
            assert named in response.json()["message"]
        assert there("GET", "/v1/export")["rows"] == []
        there("POST", "/v1/import", export)
        other.kill()
        other.start()
        assert there.statuses(name) == {"1": "OUT_OF_SERVICE"}
        assert there("GET", path(name)) == http("GET", path(name))
        assert there("GET", "/v1/history", service=name) == http("GET", "/v1/history", service=name)


def test_a_second_server_on_the_folder_is_refused(server, spawn):
    second = spawn(*SERVE, "--data-dir", server.folder)
    assert second.wait() == 1
    assert "another server is using" in second.output


def test_with_no_data_dir_the_users_data_folder_is_used(spawn, tmp_path):
    server = spawn(*SERVE, env={"HOME": tmp_path, "XDG_DATA_HOME": tmp_path}).wait_for_output("ready on")
    port = server.output.split(":")[-1].strip()
    assert list(tmp_path.glob(f"**/server-{port}/registry.db"))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_refuses_the_change_and_loses_nothing(name):
    with Server() as server:
        http = Http(server)
        http("POST", path(name) + "/instances", record(name, 1, persistent=True))
        large = {"metadata": {"pad": "x" * 60_000}}
        unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (32_000, unlimited[1]))
        response = http.send("PUT", path(name, "1", "metadata"), large)
        assert response.status_code == 507
        assert "disk full" in response.json()["message"]
        assert http("GET", path(name) + "/instances")[0]["metadata"] == {}
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
        http("POST", path(name, "1", "drain"))
        server.kill()
        server.start()
        assert http.statuses(name) == {"1": "OUT_OF_SERVICE"}


def run_sql(file, statement):
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.execute(statement)


async def opened(file):
    database = Database()
    table = database.table("note", dict[str, str], 1)
    store = SqliteStore(file)
    try:
        await database.open(store)
    except Exception:
        await store.close()
        raise
    return database, table, store


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda file: file.write_bytes(b"not a database" * 500), "damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:5000]), "damaged"),
        (lambda file: file.write_bytes(b"S"), "damaged"),
        (lambda file: file.write_bytes(b""), "damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:4096].ljust(file.stat().st_size, b"x")), "damaged"),
        (lambda file: run_sql(file, "UPDATE items SET value = x'7b'"), "damaged"),
        (lambda file: run_sql(file, "PRAGMA user_version = 9"), "schema 9"),
    ],
    ids=["garbage", "cut", "one byte", "empty", "overwritten", "row", "newer"],
)
async def test_a_damaged_file_is_named_and_left_alone(tmp_path, damage, named):
    database, table, store = await opened(file := tmp_path / "registry.db")
    await database.transact(lambda transaction: transaction.put(table, ("a",), {"b": "c"}))
    await store.close()
    damage(file)
    before = file.read_bytes()
    with pytest.raises(Exception, match=named):
        await opened(file)
    assert file.read_bytes() == before


async def test_a_batch_whose_expectation_fails_writes_nothing(tmp_path):
    database, _, store = await opened(tmp_path / "registry.db")
    await store.commit({"note/a": b"{}"}, {"note/a": 0})
    with pytest.raises(ConflictError):
        await store.commit({"note/b": b"{}"}, {"note/a": 0})
    await store.commit({"note/a": None}, {"note/a": database.items["note/a"].version})
    assert not database.items
    await store.close()


async def test_the_history_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_RECORDS", 3)
    database = Database()
    log = history.History(database, Registry())
    await database.open(store := SqliteStore(tmp_path / "registry.db"))
    await asyncio.gather(*(database.transact(lambda t, n=n: log.note(t, SERVER, str(n))) for n in range(6)))
    assert [each.action for each in log.newest_first()] == ["5", "4", "3"]
    assert len(database.items) == 3
    await store.close()
