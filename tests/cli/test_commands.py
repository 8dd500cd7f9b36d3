import json
import signal
import socket
import subprocess

import pytest

from discovery import Discovery, Registration, Split, Status
from tests.support import BIN, free_port, wait_until
from tests.support.registries.native import Server


def run(*arguments, code=0, input=None):
    command = [BIN / "discovery", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, input=input)
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout if code == 0 else result.stdout + result.stderr


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.fixture
def sdk(server, monkeypatch, request):
    monkeypatch.setenv("DISCOVERY_URL", server.url)
    monkeypatch.setenv("DISCOVERY_NAMESPACE", request.node.originalname)
    with Discovery() as discovery:
        discovery.registry.register(ME)
        yield discovery


ME = Registration(service_id="orders", instance_id="a/1", host="127.0.0.1", port=8001, metadata={"v": "1"})


def shown(sdk):
    (instance,) = sdk.backend.get_instances("orders")
    return instance


def test_looking_up(sdk):
    sdk.registry.register(ME.replace(instance_id="b", status=Status.DOWN))
    assert json.loads(run("services", "--json")) == ["orders"]
    assert run("services").split() == ["SERVICE", "UP", "LISTED", "orders", "1", "2"]
    assert json.loads(run("instances", "orders", "--up", "--json")) == [ME.to_dict()]
    assert run("instances", "orders").splitlines()[2].split() == ["b", ME.uri, "DOWN", "1", "v=1"]
    assert json.loads(run("instances", "nobody", "--json")) == []


def test_any_backend_can_be_read_and_says_what_it_cannot_do():
    url = "static://?orders=127.0.0.1:1"
    assert "http://127.0.0.1:1" in run("instances", "orders", "--url", url)
    assert "cannot store a drain" in run("drain", "orders", "a", "--url", url, code=1)
    assert "native://" in run("weight", "orders", "a", "2", "--url", url, code=1)


def test_control_characters_do_not_reach_the_terminal(sdk):
    sdk.registry.register(ME.replace(metadata={"v": "\x1b[2J\x9b\n\u202e"}))
    assert r"v=\x1b[2J\x9b\n\u202e" in run("instances", "orders")
    assert run("instances", "orders", "--json").strip().isprintable()


def test_what_the_output_cannot_encode_is_escaped(sdk, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    sdk.registry.register(ME.replace(metadata={"city": "杭州"}))
    assert r"city=\u676d\u5dde" in run("instances", "orders")


@pytest.mark.parametrize("options", [["--json"], []])
def test_watching(sdk, spawn, options):
    watcher = spawn(BIN / "discovery", "watch", "orders", *options).wait_for_output("a/1")
    sdk.registry.deregister(ME)
    watcher.wait_for_output('"instances": []' if options else "orders: 0 of 0 up")
    watcher.signal(signal.SIGINT)
    assert watcher.wait() == 0


def test_steering(sdk):
    run("drain", "orders", "a/1")
    assert shown(sdk).status is Status.OUT_OF_SERVICE
    assert json.loads(run("resume", "orders", "a/1", "--json")) == {"message": "Resumed a/1."}
    run("weight", "orders", "a/1", "2.5")
    run("metadata", "orders", "a/1", "zone=a=b")
    assert shown(sdk) == ME.to_instance().replace(weight=2.5, metadata={"v": "1", "zone": "a=b"})
    run("weight", "orders", "a/1", "default")
    assert shown(sdk).weight == 1
    run("strategy", "orders", "random")
    run("split", "orders", "v=2", "5%")
    policy = sdk.client.snapshot("orders").policy
    assert (policy.strategy, policy.splits) == ("random", (Split("v", "2", 5),))
    run("split", "orders", "v=2", "default")
    wait_until(lambda: not sdk.client.snapshot("orders").policy.splits)
    assert json.loads(run("history", "orders", "--json"))[-1]["action"] == "drain"
    assert "resume" in run("history")


def test_review():
    with Server("--review") as server, Discovery(server.url) as sdk:
        sdk.registry.register(ME)
        assert "discovery approve" in run("doctor", "orders", "--url", server.url, code=1)
        run("reject", "orders", "a/1", "--url", server.url)
        assert shown(sdk).status is Status.REJECTED
        run("approve", "orders", "a/1", "--url", server.url)
        run("approve", "orders", "--all", "--url", server.url)
        sdk.registry.register(ME.replace(instance_id="b"))
        assert len(sdk.client.get_instances("orders")) == 2


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("drain orders nobody", 1, "nobody"),
        ("weight orders a/1 -1", 2, "weight must be"),
        ("weight orders a/1 nan", 2, "weight must be"),
        ("strategy orders fastest", 2, "round_robin"),
        ("split orders v=2 101", 2, "percent"),
        ("approve orders", 2, "--all"),
        ("drain orders \udcff", 2, "UTF-8"),
        ("metadata orders a/1 v=\udcff", 2, "UTF-8"),
    ],
)
def test_mistakes_have_a_message_and_an_exit_code(sdk, arguments, code, message):
    assert message in run(*arguments.split(), code=code)


@pytest.mark.parametrize("command", ["services", "watch orders", "strategy orders random"])
def test_a_registry_that_is_down(command):
    output = run(*command.split(), "--url", f"native://127.0.0.1:{free_port()}", code=3)
    assert len(output.splitlines()) == 1


def test_tokens_and_moving_data(sdk, monkeypatch):
    run("weight", "orders", "a/1", "7")
    export = run("export")
    with Server(env={"DISCOVERY_SERVER_ADMIN_TOKEN": (admin := "a-long-enough-admin-token")}) as other:
        monkeypatch.setenv("DISCOVERY_URL", other.url)
        run("import", "-", input=export, code=4)
        assert "credentials" in run("doctor", code=1)
        monkeypatch.setenv("DISCOVERY_TOKEN", admin)
        run("import", "-", input="\ufeff" + export.replace("\n", "\r\n\r\n"))
        token = run("token", "create", "app", "--role", "register", "--service", "orders").strip()
        assert ["app", "register", "all", "orders"] in [
            line.split() for line in run("token", "list").splitlines()
        ]
        with Discovery(token=token) as app:
            app.registry.register(ME)
            assert shown(app).weight == 7
        run("token", "revoke", "app")
        run("services", "--url", f"{other.url}?token={token}", code=4)


def test_config_shows_origins_and_no_secret(monkeypatch):
    monkeypatch.setenv("DISCOVERY_TOKEN", "hunter2")
    arguments = ("config", "--url", "consul://me:hunter2@h")
    assert "hunter2" not in run(*arguments)
    settings = json.loads(run(*arguments, "--json"))
    assert settings["token"] == {"value": "***", "from": "the environment variable DISCOVERY_TOKEN"}
    assert settings["retries"] == {"value": 2, "from": "default"}


def test_the_doctor(sdk):
    with socket.create_server(("127.0.0.1", 0)) as app:
        sdk.registry.register(ME.replace(port=app.getsockname()[1]))
        assert {each["topic"] for each in json.loads(run("doctor", "--json"))} == {
            "address",
            "registry",
            "orders",
        }
    assert "a/1 does not answer" in run("doctor", "orders", code=1)
    assert "did you mean orders?" in run("doctor", "Order", code=1)
    assert "check url" in run("doctor", "--url", f"native://127.0.0.1:{free_port()}", code=1)
