"""Commands that steer traffic. Each returns once the registry has stored the change."""

from typing import Annotated

import typer

from discovery import Split, ValidationError
from discovery.balancing.settings import STRATEGIES
from discovery.cli.common import InstanceId, Name, Namespace, Url, connect, say
from discovery.cli.rest import Rest, path_of
from discovery.model import check_weight

app = typer.Typer()

CLEAR = "default"
# So that "-1" reaches the check that names the limits, and is not taken for an option.
_NUMBERS = {"ignore_unknown_options": True}


@app.command()
def drain(name: Name, instance_id: InstanceId, url: Url = None, namespace: Namespace = None) -> None:
    """Take an instance out of rotation until it is resumed, even if it restarts."""
    with connect(url, namespace) as discovery:
        discovery.backend.set_drained(name, instance_id, True)
    say(f"Drained {instance_id}.")


@app.command()
def resume(name: Name, instance_id: InstanceId, url: Url = None, namespace: Namespace = None) -> None:
    """End a drain."""
    with connect(url, namespace) as discovery:
        discovery.backend.set_drained(name, instance_id, False)
    say(f"Resumed {instance_id}.")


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
) -> None:
    """Let callers have an instance that is under review."""
    if (instance_id is None) == (whole is None):
        raise ValidationError("give either an instance's id or --all")
    if whole is None:
        Rest(url, namespace).call("POST", f"{path_of(name, instance_id)}/approve")
        say(f"Approved {instance_id}.")
    else:
        Rest(url, namespace).call("PUT", f"{path_of(name)}/approval", {"approved": whole})
        say(
            f"Every instance of {name} is approved."
            if whole
            else f"Instances of {name} are reviewed one by one."
        )


@app.command()
def reject(name: Name, instance_id: InstanceId, url: Url = None, namespace: Namespace = None) -> None:
    """Keep an instance from callers until it is approved."""
    Rest(url, namespace).call("POST", f"{path_of(name, instance_id)}/reject")
    say(f"Rejected {instance_id}.")


@app.command(context_settings=_NUMBERS)
def weight(
    name: Name,
    instance_id: InstanceId,
    value: Annotated[
        str, typer.Argument(metavar="N", help=f"0 gets no traffic; '{CLEAR}' is its own weight.")
    ],
    url: Url = None,
    namespace: Namespace = None,
) -> None:
    """Set an instance's share of the traffic."""
    number = None if value == CLEAR else check_weight(_number("weight", value))
    Rest(url, namespace).call("PUT", f"{path_of(name, instance_id)}/weight", {"weight": number})
    say(f"{instance_id} has {'its own weight' if number is None else f'the weight {number:g}'}.")


@app.command()
def metadata(
    name: Name,
    instance_id: InstanceId,
    pairs: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="None clears them.")
    ] = None,
    url: Url = None,
    namespace: Namespace = None,
) -> None:
    """Lay metadata over an instance's own, in place of what was laid over it before."""
    overlay = dict(map(_pair, pairs or ()))
    Rest(url, namespace).call("PUT", f"{path_of(name, instance_id)}/metadata", {"metadata": overlay})
    say(f"{instance_id} has its own metadata{f', with {len(overlay)} laid over it' if overlay else ''}.")


@app.command()
def strategy(
    name: Name,
    value: Annotated[str, typer.Argument(metavar="STRATEGY", help=f"{', '.join(STRATEGIES)} or {CLEAR}.")],
    url: Url = None,
    namespace: Namespace = None,
) -> None:
    """Set how a service's callers balance. A caller's own setting wins."""
    Rest(url, namespace).call(
        "PUT", f"{path_of(name)}/strategy", {"strategy": None if value == CLEAR else value}
    )
    say(f"Callers of {name} use the {value} strategy.")


@app.command(context_settings=_NUMBERS)
def split(
    name: Name,
    match: Annotated[str, typer.Argument(metavar="KEY=VALUE", help="The canary's metadata.")],
    percent: Annotated[str, typer.Argument(help=f"0 rolls back; '{CLEAR}' removes the rule.")],
    url: Url = None,
    namespace: Namespace = None,
) -> None:
    """Send a share of the calls to the instances with this metadata, however many they are."""
    key, value = _pair(match)
    if percent == CLEAR:
        Rest(url, namespace).call("DELETE", f"{path_of(name)}/splits", key=key, value=value)
        say(f"{name} has no rule for {match}.")
    else:
        rule = Split(key, value, _number("percent", percent.removesuffix("%")))
        Rest(url, namespace).call("PUT", f"{path_of(name)}/splits", rule)
        say(f"{rule.percent:g}% of the calls to {name} go to {match}.")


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
