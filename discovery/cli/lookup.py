"""Commands that look into any registry."""

import contextlib
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer

from discovery import RegistryUnavailableError, ServiceInstance, Snapshot, Status
from discovery.cli.common import Json, Name, Namespace, Url, connect, print_json, print_table, say
from discovery.model import EVERY_SERVICE

app = typer.Typer()


@app.command()
def services(url: Url = None, namespace: Namespace = None, as_json: Json = False) -> None:
    """List the services."""
    with connect(url, namespace) as discovery:
        names = discovery.client.get_services()
        if as_json:
            return print_json(names)
        with ThreadPoolExecutor(16) as pool:
            lists = list(pool.map(discovery.backend.get_instances, names))
    rows = [
        (name, sum(instance.status is Status.UP for instance in listed), len(listed))
        for name, listed in zip(names, lists, strict=True)
    ]
    return print_table(("SERVICE", "UP", "LISTED"), rows)


@app.command()
def instances(
    name: Name,
    up: Annotated[bool, typer.Option("--up", help="Only those that may be called.")] = False,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List a service's instances, of every status."""
    with connect(url, namespace) as discovery:
        snapshot = discovery.client.snapshot(name)
    listed = sorted(snapshot.instances if up else snapshot.all_instances, key=lambda each: each.instance_id)
    if snapshot.stale and not snapshot.known:
        raise RegistryUnavailableError(f"no instance of {name} is known, but a registry is out of reach")
    if snapshot.stale:
        say("The registry cannot vouch for this list at the moment.", error=True)
    if as_json:
        print_json([instance.to_dict() for instance in listed])
    elif listed:
        print_table(("ID", "URI", "STATUS", "WEIGHT", "METADATA"), map(_row, listed))
    else:
        say(f"{name} has no instance{' that is up' if up else ''}.", error=True)


@app.command()
def watch(name: Name, url: Url = None, namespace: Namespace = None, as_json: Json = False) -> None:
    """Print a service's changes until interrupted. The name '*' is every service."""
    snapshots: queue.SimpleQueue[Snapshot] = queue.SimpleQueue()
    shown: dict[str, Snapshot] = {}
    with connect(url, namespace) as discovery, contextlib.suppress(KeyboardInterrupt):
        # A subscription would wait out a wrong address in silence.
        discovery.client.get_services() if name == EVERY_SERVICE else discovery.client.snapshot(name)
        discovery.client.subscribe(name, snapshots.put)
        while snapshot := snapshots.get():
            if as_json:
                listed = [instance.to_dict() for instance in snapshot.instances]
                print_json({"service_id": snapshot.service_id, "stale": snapshot.stale, "instances": listed})
            else:
                _print_change(shown.get(snapshot.service_id), snapshot)
                shown[snapshot.service_id] = snapshot


def _print_change(old: Snapshot | None, new: Snapshot) -> None:
    before = {instance.instance_id: instance for instance in old.all_instances} if old else {}
    for instance in new.all_instances:
        if (earlier := before.pop(instance.instance_id, None)) != instance:
            say(f"  {'~' if earlier else '+'} {'  '.join(_row(instance))}".rstrip())
    for instance_id in before:
        say(f"  - {instance_id}")
    stale = " (stale)" if new.stale else ""
    say(f"{time.strftime('%X')} {new.service_id}: {len(new.instances)} of {len(new.all_instances)} up{stale}")


def _row(instance: ServiceInstance) -> tuple[str, ...]:
    metadata = " ".join(f"{key}={value}" for key, value in sorted(instance.metadata.items()))
    return instance.instance_id, instance.uri, instance.status, f"{instance.weight:g}", metadata
