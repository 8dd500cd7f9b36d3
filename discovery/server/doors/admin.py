"""The REST routes for operators: governance, tokens, export and import."""

from typing import ClassVar

import msgspec

from discovery.model import Split
from discovery.server import transfer
from discovery.server.access import Grant
from discovery.server.doors.routes import INSTANCE, SERVICE, Call, Routes

routes = Routes()


class Body(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Weight(Body):
    weight: float | None


class Metadata(Body):
    metadata: dict[str, str | int | float | bool]


class Approval(Body):
    approved: bool


class Strategy(Body):
    strategy: str | None


class SplitChoice(msgspec.Struct):
    keeps_blanks: ClassVar[bool] = True  # a missing one matches every rule
    key: str | None = None
    value: str | None = None


class ListedToken(Grant, frozen=True, kw_only=True):
    configured: bool


class NewToken(Grant, frozen=True, kw_only=True):
    token: str


class Imported(msgspec.Struct):
    rows: int


@routes.add("POST", INSTANCE + "/drain")
async def drain(call: Call) -> None:
    """Take the instance out of rotation."""
    await call.server.governance.drain(call.caller, *call.key, True)


@routes.add("POST", INSTANCE + "/resume")
async def resume(call: Call) -> None:
    """End a drain."""
    await call.server.governance.drain(call.caller, *call.key, False)


@routes.add("POST", INSTANCE + "/approve")
async def approve(call: Call) -> None:
    """Approve the instance at its present address."""
    await call.server.governance.approve(call.caller, *call.key)


@routes.add("POST", INSTANCE + "/reject")
async def reject(call: Call) -> None:
    """Keep callers from this id until it is approved."""
    await call.server.governance.reject(call.caller, *call.key)


@routes.add("PUT", INSTANCE + "/weight")
async def set_weight(call: Call, body: Weight) -> None:
    """Override the instance's weight."""
    await call.server.governance.set_weight(call.caller, *call.key, body.weight)


@routes.add("PUT", INSTANCE + "/metadata")
async def set_metadata(call: Call, body: Metadata) -> None:
    """Lay entries over the instance's own metadata."""
    await call.server.governance.set_metadata(call.caller, *call.key, body.metadata)


@routes.add("DELETE", INSTANCE + "/override")
async def reset(call: Call) -> None:
    """Forget every decision about the instance."""
    await call.server.governance.reset(call.caller, *call.key)


@routes.add("PUT", SERVICE + "/approval")
async def approve_service(call: Call, body: Approval) -> None:
    """Approve every instance of the service, present and future."""
    await call.server.governance.approve_service(call.caller, call.namespace, call.name, body.approved)


@routes.add("PUT", SERVICE + "/strategy")
async def set_strategy(call: Call, body: Strategy) -> None:
    """Set the strategy of callers that have not chosen one."""
    await call.server.governance.set_strategy(call.caller, call.namespace, call.name, body.strategy)


@routes.add("PUT", SERVICE + "/splits")
async def set_split(call: Call, body: Split) -> None:
    """Add or change a canary rule."""
    await call.server.governance.set_split(call.caller, call.namespace, call.name, body)


@routes.add("DELETE", SERVICE + "/splits")
async def remove_splits(call: Call, query: SplitChoice) -> None:
    """Remove the canary rules that match."""
    await call.server.governance.remove_splits(call.caller, call.namespace, call.name, query.key, query.value)


@routes.add("GET", "/v1/tokens")
async def list_tokens(call: Call) -> list[ListedToken]:
    """What each token allows."""
    listed = call.server.tokens.grants(call.caller)
    return [
        ListedToken(**msgspec.structs.asdict(grant), configured=configured) for grant, configured in listed
    ]


@routes.add("POST", "/v1/tokens")
async def create_token(call: Call, body: Grant) -> NewToken:
    """Create a token. It is shown only in this answer."""
    return NewToken(**msgspec.structs.asdict(body), token=await call.server.tokens.create(call.caller, body))


@routes.add("DELETE", "/v1/tokens/{name}")
async def revoke_token(call: Call) -> None:
    """Revoke a token, and close its connections."""
    await call.server.tokens.revoke(call.caller, call.name)


@routes.add("GET", "/v1/export")
async def export(call: Call) -> transfer.Export:
    """Everything that is stored."""
    return transfer.export_all(call.server, call.caller)


@routes.add("POST", "/v1/import")
async def load(call: Call, body: transfer.Export) -> Imported:
    """Store an export's rows, over those with the same keys."""
    await transfer.import_all(call.server, call.caller, body)
    return Imported(len(body.rows))
