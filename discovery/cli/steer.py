"""Commands that steer traffic. Each returns once the registry has stored the change."""

from typing import Annotated

import typer

from discovery import Split, ValidationError
from discovery.balancing.settings import STRATEGIES
from discovery.cli.common import InstanceId, Json, Name, Namespace, Url, connect, print_json, say
from discovery.cli.rest import Rest, path_of
from discovery.model import check_weight

app = typer.Typer()

CLEAR = "default"
# So that "-1" reaches the check that names the limits, and is not taken for an option.
_NUMBERS = {"ignore_unknown_options": True}


@app.command()
def drain(
    name: Name, instance_id: InstanceId, url: Url = None, namespace: Namespace = None, as_json: Json = False
) -> None:
    """Take an instance out of rotation until it is resumed, even if it restarts."""
    with connect(url, namespace) as discovery:
        discovery.backend.set_drained(name, instance_id, True)
    _done(as_json, f"Drained {instance_id}.")


@app.command()
def resume(
    name: Name, instance_id: InstanceId, url: Url = None, namespace: Namespace = None, as_json: Json = False
) -> None:
    """End a drain."""
    with connect(url, namespace) as discovery:
        discovery.backend.set_drained(name, instance_id, False)
    _done(as_json, f"Resumed {instance_id}.")


@app.command()
def approve(
    name: Name,
    instance_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The instance.")] = None,
    whole: Annotated[
        bool | None,
        typer.Option("--all/--not-all", help="Approve every instance, present and future; or stop doing so."),
    ] = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Let callers have an instance that is under review."""
    if (instance_id is None) == (whole is None):
        raise ValidationError("give either an instance's id or --all")
    if whole is None:
        Rest(url, namespace).call("POST", f"{path_of(name, instance_id)}/approve")
        _done(as_json, f"Approved {instance_id}.")
    else:
        Rest(url, namespace).call("PUT", f"{path_of(name)}/approval", {"approved": whole})
        _done(
            as_json,
            f"Every instance of {name} is approved."
            if whole
            else f"Instances of {name} are reviewed one by one.",
        )


@app.command()
def reject(
    name: Name, instance_id: InstanceId, url: Url = None, namespace: Namespace = None, as_json: Json = False
) -> None:
    """Keep an instance from callers until it is approved."""
    Rest(url, namespace).call("POST", f"{path_of(name, instance_id)}/reject")
    _done(as_json, f"Rejected {instance_id}.")


@app.command(context_settings=_NUMBERS)
def weight(
    name: Name,
    instance_id: InstanceId,
    value: Annotated[
        str, typer.Argument(metavar="N", help=f"0 gets no traffic; '{CLEAR}' is its own weight.")
    ],
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Set an instance's share of the traffic."""
    number = None if value == CLEAR else check_weight(_number("weight", value))
    Rest(url, namespace).call("PUT", f"{path_of(name, instance_id)}/weight", {"weight": number})
    _done(as_json, f"{instance_id} has {'its own weight' if number is None else f'the weight {number:g}'}.")


@app.command()
def metadata(
    name: Name,
    instance_id: InstanceId,
    pairs: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="None clears them.")
    ] = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Lay metadata over an instance's own, in place of what was laid over it before."""
    overlay = dict(map(_pair, pairs or ()))
    Rest(url, namespace).call("PUT", f"{path_of(name, instance_id)}/metadata", {"metadata": overlay})
    _done(
        as_json,
        f"{instance_id} has its own metadata{f', with {len(overlay)} laid over it' if overlay else ''}.",
    )


@app.command()
def strategy(
    name: Name,
    value: Annotated[str, typer.Argument(metavar="STRATEGY", help=f"{', '.join(STRATEGIES)} or {CLEAR}.")],
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Set how a service's callers balance. A caller's own setting wins."""
    _set_rule(Rest(url, namespace), name, "strategy", {"strategy": None if value == CLEAR else value})
    _done(as_json, f"Callers of {name} use the {value} strategy.")


@app.command(context_settings=_NUMBERS)
def split(
    name: Name,
    match: Annotated[str, typer.Argument(metavar="KEY=VALUE", help="The canary's metadata.")],
    percent: Annotated[str, typer.Argument(help=f"0 rolls back; '{CLEAR}' removes the rule.")],
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Send a share of the calls to the instances with this metadata, however many they are."""
    key, value = _pair(match)
    if percent == CLEAR:
        Rest(url, namespace).call("DELETE", f"{path_of(name)}/splits", key=key, value=value)
        _done(as_json, f"{name} has no rule for {match}.")
    else:
        rule = Split(key, value, _number("percent", percent.removesuffix("%")))
        _set_rule(Rest(url, namespace), name, "splits", rule)
        _done(as_json, f"{rule.percent:g}% of the calls to {name} go to {match}.")


def _set_rule(rest: Rest, name: str, kind: str, rule: object) -> None:
    """A rule may come before its service, so a mistyped name is no error."""
    rest.call("PUT", f"{path_of(name)}/{kind}", rule)
    if not rest.call("GET", path_of(name))["instances"]:
        say(f"{name} has no instance at the moment: check its name.", error=True)


def _done(as_json: bool, message: str) -> None:
    if as_json:
        print_json({"message": message})
    else:
        say(message)


def _number(field: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValidationError(f"{field} must be a number or {CLEAR!r}; got {text!r}") from None


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ValidationError(f"expected KEY=VALUE; got {text!r}")
    return key, value
