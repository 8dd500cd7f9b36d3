"""The state machine against a plain model, over random sequences of operations."""

import json

from hypothesis import given
from hypothesis import strategies as st

from discovery import ServiceInstance
from discovery.server.events import InstancesChanged
from discovery.server.rules import Override
from discovery.server.state import Holder, Registry

STEPS = st.tuples(
    st.sampled_from(["publish", "publish", "withdraw", "replace", "release", "drain", "resume"]),
    st.integers(0, 2),
    st.lists(st.sampled_from("abc"), max_size=3),
    st.integers(1, 2),
)


@given(st.lists(STEPS, min_size=10, max_size=40))
def test_the_list_and_its_deltas_match_the_model(steps):
    registry, holders = Registry(), [Holder("connection") for _ in range(3)]
    claims, drained, followed = {key: {} for key in "abc"}, set(), {}

    def follow(event):
        for key in event.ids:
            entry = event.service.entries.get(key)
            followed[key] = entry and entry.instance.to_dict()

    registry.bus.on(InstancesChanged, follow)
    for action, number, keys, port in steps:
        holder = holders[number]
        instances = [ServiceInstance(service_id="s", instance_id=key, host="h", port=port) for key in keys]
        leaving = {"withdraw": keys, "replace": set("abc") - set(keys), "release": "abc"}.get(action, ())
        for key in leaving:
            claims[key].pop(holder, None)
        for instance in instances if action in ("publish", "replace") else ():
            claims[instance.instance_id][holder] = instance
        if action == "publish":
            registry.publish(holder, "n", instances)
        elif action == "replace":
            registry.replace(holder, "n", "s", instances)
        elif action == "withdraw":
            registry.withdraw(holder, "n", [("s", key) for key in keys])
        elif action == "release":
            registry.release(holder)
        else:
            drained = drained | set(keys) if action == "drain" else drained - set(keys)
            for key in keys:
                registry.set_override("n", "s", key, Override(drained=True) if action == "drain" else None)

        expected = {
            key: [*held.values()][-1].to_dict() | {"status": "OUT_OF_SERVICE" if key in drained else "UP"}
            for key, held in claims.items()
            if held
        }
        listed = json.loads(registry.service("n", "s").encoded_in_full(everything=True))
        assert {each["instance_id"]: each for each in listed} == expected
        assert {key: each for key, each in followed.items() if each} == expected
        assert bool(registry.services) == bool(expected or drained)
