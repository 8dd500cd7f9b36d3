"""Commands that explain this machine's set-up."""

import difflib
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal, NamedTuple

import msgspec
import typer

from discovery import AuthError, Discovery, DiscoveryError, ServiceInstance, Settings, Status, config
from discovery.cli.common import Json, Namespace, Url, connect, print_json, print_table, say

app = typer.Typer()

MOST_PROBES = 256
_WHY_NOT_UP = {
    Status.DOWN: "failing their health check",
    Status.OUT_OF_SERVICE: "drained (see `discovery resume`) or taken out by their owner",
    Status.PENDING: "waiting for `discovery approve`",
}


class Finding(NamedTuple):
    level: Literal["ok", "note", "problem"]
    topic: str
    message: str


@app.command("config")
def show_config(url: Url = None, namespace: Namespace = None, as_json: Json = False) -> None:
    """Show each setting, and where it came from. Secrets are masked."""
    settings, origins = config.load({"url": url, "namespace": namespace})
    values = msgspec.to_builtins(settings.masked(), enc_hook=repr)
    if as_json:
        print_json(
            {key: {"value": value, "from": origins.get(key, "default")} for key, value in values.items()}
        )
    else:
        keys = sorted(values, key=lambda key: (key not in origins, key))
        rows = [(key, origins.get(key, "default"), msgspec.json.encode(values[key]).decode()) for key in keys]
        print_table(("SETTING", "FROM", "VALUE"), rows)


@app.command()
def doctor(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="By default, every service.")] = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Explain why an app is not found. Run it where the app runs. Exits with 1 if it finds a problem."""
    settings = config.load({"url": url, "namespace": namespace}).settings
    with connect(url, namespace) as discovery:
        findings = list(_check_app(settings, discovery))
    for one_url in settings.url:
        with connect(one_url, namespace) as discovery:
            findings += _check_registry(discovery, name or settings.name)
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        for level, topic, message in findings:
            say(f"{level:<8}{topic}: {message}")
    raise typer.Exit(any(finding.level == "problem" for finding in findings))


def _check_app(settings: Settings, discovery: Discovery) -> Iterator[Finding]:
    from discovery.lifecycle.address import choose_address  # psutil would slow every other command

    if not settings.enabled:
        yield Finding("problem", "settings", "enabled is false, so an app neither registers nor looks up")
    elif not settings.auto_register:
        yield Finding("note", "settings", "auto_register is false, so an app only looks others up")
    try:
        host, reason = choose_address(settings, (), discovery.backend)
        yield Finding("ok", "address", f"an app that listens on every interface advertises {host}: {reason}")
    except DiscoveryError as error:
        yield Finding("problem", "address", str(error))


def _check_registry(discovery: Discovery, name: str | None) -> Iterator[Finding]:
    where = f"{discovery.client.description}, namespace {discovery.backend.url.namespace}"
    try:
        names = discovery.client.get_services()
        yield Finding("ok", "registry", f"{where}, answers and lists {len(names)} service(s)")
        with ThreadPoolExecutor(16) as pool:
            wanted = [name] if name else names
            for findings in pool.map(lambda each: list(_check_service(discovery, each, names)), wanted):
                yield from findings
    except AuthError as error:
        yield Finding("problem", "credentials", f"{error}; check token, or username and password")
    except DiscoveryError as error:
        yield Finding("problem", "registry", f"{error}; check url, and that the registry runs")


def _check_service(discovery: Discovery, name: str, names: Sequence[str]) -> Iterator[Finding]:
    if not (listed := discovery.backend.get_instances(name)):
        by_lower_case = {each.lower(): each for each in names if each != name}
        similar = [
            by_lower_case[each] for each in difflib.get_close_matches(name.lower(), by_lower_case, n=1)
        ]
        hint = f"did you mean {similar[0]}?" if similar else "does it run, with this url and namespace?"
        yield Finding("problem", name, f"no instance is listed; {hint}")
        return
    usable = [each for each in listed if each.status is Status.UP and each.weight]
    for status, count in Counter(
        each.status for each in listed if not (each.status is Status.UP and each.weight)
    ).items():
        why = "of weight 0" if status is Status.UP else _WHY_NOT_UP.get(status, status)
        yield Finding(
            "note" if usable else "problem", name, f"{count} of {len(listed)} instance(s) are {why}"
        )
    probed = usable[:MOST_PROBES]
    with ThreadPoolExecutor(32) as pool:
        failures = [failure for failure in pool.map(_probe, probed) if failure]
    for failure in failures:
        yield Finding("problem", name, failure)
    if len(failures) < len(probed):
        yield Finding(
            "ok", name, f"{len(probed) - len(failures)} of {len(probed)} instance(s) tried accept connections"
        )


def _probe(instance: ServiceInstance) -> str | None:
    try:
        socket.create_connection((instance.host, instance.port), timeout=1).close()
    except (OSError, UnicodeError) as error:
        return f"{instance.instance_id} does not answer at {instance.address} ({error}); is that its address?"
    return None
