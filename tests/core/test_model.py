import copy
import pickle

import msgspec
import pytest

from discovery import Registration, ServiceInstance, Status, ValidationError

GOOD = {"service_id": "orders", "host": "10.0.0.7", "port": 8000}


def test_defaults():
    me = Registration(**GOOD)
    assert me.to_dict() == GOOD | {
        "instance_id": "orders-10.0.0.7-8000",
        "secure": False,
        "scheme": "http",
        "uri": "http://10.0.0.7:8000",
        "metadata": {},
        "weight": 1.0,
        "status": Status.UP,
    }


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("service_id", name) for name in ("", "*", "a b", "a\n", "-a", "é", "x" * 256, None)],
        *[
            ("host", host)
            for host in ("", "http://h", "h:80", "h/x", "a b", "h\n", "u@h", "0.0.0.0", "[::]", None)
        ],
        *[("port", port) for port in (0, -1, 65536, "80", 80.0, True)],
        *[("weight", weight) for weight in (-1, float("nan"), float("inf"), "2", True, 10**400)],
        *[("instance_id", text) for text in ("a\x1b[2J", "x" * 1025, 7)],
        *[("metadata", table) for table in ({"": "x"}, {1: "x"}, {"a": None}, {"a": "\ud800"}, ["a"])],
        ("metadata", {"a": "x" * 70000}),
        ("metadata", {str(number): "" for number in range(257)}),
        ("status", "FINE"),
        ("scheme", "ht tp"),
        ("secure", "yes"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(ValidationError, match=field):
        Registration(**GOOD | {field: value})


def test_ipv6_is_stored_bare_and_bracketed_in_urls():
    me = Registration(**GOOD | {"host": "[2001:DB8:0::1]"}, secure=True)
    assert (me.host, me.uri) == ("2001:db8::1", "https://[2001:db8::1]:8000")


def test_metadata_is_copied_and_becomes_text():
    given = {"replicas": 3, "ratio": 0.5, "canary": True}
    me = Registration(**GOOD, metadata=given)
    given["later"] = "x"
    assert me.metadata == {"replicas": "3", "ratio": "0.5", "canary": "true"}


def test_replace_moves_a_default_id_and_scheme_along_and_keeps_a_chosen_one():
    moved = Registration(**GOOD, secure=True).replace(port=9000, secure=False)
    assert (moved.instance_id, moved.uri) == ("orders-10.0.0.7-9000", "http://10.0.0.7:9000")
    kept = Registration(**GOOD, instance_id="a", scheme="grpc").replace(port=9000, secure=True)
    assert (kept.instance_id, kept.scheme) == ("a", "grpc")
    assert Registration(**GOOD, secure=True).replace(scheme="http").uri == "http://10.0.0.7:8000"


def test_records_are_frozen_hashable_and_travel():
    me = Registration(**GOOD, metadata={"a": "b"})
    with pytest.raises(AttributeError):
        me.port = 1
    assert {me, copy.deepcopy(me), pickle.loads(pickle.dumps(me))} == {me}
    assert msgspec.json.decode(msgspec.json.encode(me), type=ServiceInstance) == me.to_instance()


def test_a_backends_own_registration_is_hashable_too():
    class Tagged(Registration, frozen=True, kw_only=True):
        tags: tuple = ()

    assert len({Tagged(**GOOD), Tagged(**GOOD)}) == 1
