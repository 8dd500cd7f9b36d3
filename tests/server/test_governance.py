import pytest

from discovery import Registration
from discovery.model import Policy, Split
from tests.server.support import Http, Socket, path, record, sdk
from tests.support import wait_until
from tests.support.registries.native import Server


@pytest.fixture(scope="module")
def reviewing():
    with Server("--review") as server:
        yield server


def test_weight_and_metadata_lie_over_the_instances_own(server, http, name):
    me = Registration(
        service_id=name, host="127.0.0.1", port=1, instance_id="1", metadata={"a": "1", "b": "1"}
    )
    with sdk(server) as app:

        def wait_for(expected):
            wait_until(lambda: app.client.get_instances(name) == (expected.to_instance(),))

        app.registry.register(me)
        http("PUT", path(name, "1", "weight"), {"weight": 0})
        http("PUT", path(name, "1", "metadata"), {"metadata": {"b": 2}})
        app.registry.register(me := me.replace(weight=5, metadata={"a": "3"}))
        wait_for(me.replace(weight=0, metadata={"a": "3", "b": "2"}))
        http("DELETE", path(name, "1", "override"))
        wait_for(me)


def test_a_policy_is_pushed_and_comes_with_the_first_list(server, http, name):
    with sdk(server) as early, sdk(server) as late:
        early.client.get_instances(name)
        http("PUT", path(name) + "/strategy", {"strategy": "random"})
        for percent in (10, 0):
            http("PUT", path(name) + "/splits", {"key": "version", "value": "2", "percent": percent})
        policy = Policy(strategy="random", splits=(Split("version", "2", 0),))
        assert late.client.snapshot(name).policy == policy
        wait_until(lambda: early.client.snapshot(name).policy == policy)
        http("DELETE", path(name) + "/splits", key="version")
        http("PUT", path(name) + "/strategy", {"strategy": None})
        wait_until(lambda: early.client.snapshot(name).policy == Policy())


def test_removing_a_split_with_a_blank_value_leaves_the_others(http, name):
    for value in ("", "2"):
        http("PUT", path(name) + "/splits", {"key": "version", "value": value, "percent": 5})
    http("DELETE", path(name) + "/splits", key="version", value="")
    http("DELETE", path(name) + "/splits", key="")
    assert http("GET", path(name))["policy"] == {"splits": [{"key": "version", "value": "2", "percent": 5}]}


def test_bad_governance_is_refused_by_name(http, name):
    http("POST", path(name) + "/instances", record(name, 1))
    http("PUT", path(name) + "/splits", {"key": "v", "value": "2", "percent": 60})
    for target, body, named in [
        (path(name, "1", "weight"), {"weight": -1}, "weight"),
        (path(name, "2", "weight"), {"weight": 1}, "no instance '2'"),
        (path(name) + "/strategy", {"strategy": "fastest"}, "round_robin"),
        (path("*") + "/approval", {"approved": True}, "one service"),
        (path(name) + "/splits", {"key": "v", "value": "3", "percent": 60}, "over 100"),
    ]:
        assert named in http.send("PUT", target, body).json()["message"]
    assert http("GET", "/v1/history", service=name)["total"] == 1


def test_a_new_version_does_not_inherit_a_drain(server, http, name):
    for version, status in [("1", "UP"), ("1", "OUT_OF_SERVICE"), ("2", "UP")]:
        with Socket(server) as provider:
            provider.do("publish", instances=[record(name, 1, metadata={"version": version})])
            assert http.statuses(name) == {"1": status}
            http("POST", path(name, "1", "drain"))
            assert http.statuses(name) == {"1": "OUT_OF_SERVICE"}


def test_a_rollback_to_the_drained_version_is_served(server, http, name):
    with Socket(server) as provider:
        provider.do("publish", instances=[record(name, 1, metadata={"version": "1"})])
        http("POST", path(name, "1", "drain"))
        provider.do("publish", instances=[record(name, 1, metadata={"version": "2"})])
        wait_until(lambda: http("GET", path(name) + "/overrides")["total"] == 0)
        provider.do("publish", instances=[record(name, 1, metadata={"version": "1"})])
        assert http.statuses(name) == {"1": "UP"}


def test_an_instance_that_a_connection_holds_cannot_be_deleted(server, http, name):
    with Socket(server) as provider:
        provider.do("publish", instances=[record(name, 1)])
        assert "drain it" in http.send("DELETE", path(name, "1")).json()["message"]


def test_an_approval_is_for_an_id_at_an_address(reviewing, name):
    http = Http(reviewing)
    with Socket(reviewing) as provider, Socket(reviewing) as newcomer:
        provider.do("publish", instances=[record(name, 1)])
        assert http("GET", path(name) + "/instances") == http("GET", "/v1/prometheus", service=name) == []
        assert http("GET", "/v1/instances", status="PENDING", service=name)["total"] == 1
        http("POST", path(name, "1", "approve"))
        provider.do("cancel", instances=[[name, "1"]])
        provider.do("publish", instances=[record(name, 1)])
        newcomer.do("publish", instances=[record(name, 2, instance_id="1")])
        assert [each["port"] for each in http("GET", path(name) + "/instances")] == [1]
        provider.do("cancel", instances=[[name, "1"]])
        assert http.statuses(name) == {"1": "PENDING"}


def test_approving_a_service_covers_all_but_the_rejected(reviewing, name):
    http = Http(reviewing)
    with Socket(reviewing) as provider:
        provider.do("publish", instances=[record(name, 1), record(name, 2)])
        http("POST", path(name, "2", "reject"))
        http("PUT", path(name) + "/approval", {"approved": True})
        provider.do("publish", instances=[record(name, 3)])
        assert http.statuses(name) == {"1": "UP", "2": "REJECTED", "3": "UP"}
        http("PUT", path(name) + "/approval", {"approved": False})
        http("POST", path(name, "2", "approve"))
        assert http.statuses(name) == {"1": "PENDING", "2": "UP", "3": "PENDING"}


def test_what_stays_away_expires_but_a_rejection_does_not(name):
    with Server("--expire-after", 1) as server, Socket(server) as provider:
        http = Http(server)
        provider.do("publish", instances=[record(name, port) for port in (1, 2, 3)])
        for instance_id, action in [("1", "drain"), ("2", "drain"), ("3", "reject")]:
            http("POST", path(name, instance_id, action))
        for service in (name, "empty"):
            http("PUT", path(service) + "/strategy", {"strategy": "random"})
        provider.do("cancel", instances=[[name, "2"], [name, "3"]])
        wait_until(lambda: http("GET", "/v1/history", q="expire")["total"] == 2)
        assert [each["instance_id"] for each in http("GET", path(name) + "/overrides")["items"]] == ["1", "3"]
        assert [(each["name"], each["policy"]) for each in http("GET", "/v1/catalog")["items"]] == [
            (name, {"strategy": "random"})
        ]
