"""How a REST route is declared, once for both the router and the OpenAPI description."""

import json
import re
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web

from discovery.errors import ValidationError
from discovery.protocol import Problem
from discovery.server.access import Caller
from discovery.server.doors.guard import CALLER, json_response, namespace_of

if TYPE_CHECKING:
    from discovery.server.app import Server

SERVICE = "/v1/services/{name}"
INSTANCE = SERVICE + "/instances/{id}"
MAX_IMPORT_BYTES = 256 * 1024 * 1024


class Call(NamedTuple):
    """One request, authenticated."""

    server: "Server"
    request: web.Request
    caller: Caller
    namespace: str

    @property
    def name(self) -> str:
        return self.request.match_info["name"]

    @property
    def key(self) -> tuple[str, str, str]:
        return self.namespace, self.name, self.request.match_info["id"]


Endpoint = TypeVar("Endpoint", bound=Callable[..., Awaitable[Any]])


class Route(NamedTuple):
    method: str
    path: str
    endpoint: Callable[..., Awaitable[Any]]
    """Takes the `Call`, then `query` and `body` if it names them: their annotations say how to read them."""
    answer: Any

    def add_to(self, server: "Server") -> None:
        kinds = self.endpoint.__annotations__

        async def handler(request: web.Request) -> web.StreamResponse:
            call, arguments = Call(server, request, request[CALLER], namespace_of(request)), {}
            if "query" in kinds:
                arguments["query"] = _read_query(request, kinds["query"])
            if "body" in kinds:
                if self.path == "/v1/import":  # the one body that may be large, and only an admin's
                    call.caller.require_unlimited("admin")
                    request = request.clone(client_max_size=MAX_IMPORT_BYTES)
                arguments["body"] = _read_body(await request.read(), kinds["body"])
            result = await self.endpoint(call, **arguments)
            if isinstance(result, web.StreamResponse):
                return result
            return json_response({} if result is None else result)

        server.routes.append(self)
        server.app.router.add_route(self.method, self.path.replace("}", ":[^/]+}"), handler)


class Routes(list[Route]):
    def add(self, method: str, path: str, answer: Any = None) -> Callable[[Endpoint], Endpoint]:
        """`answer` is for an endpoint whose return annotation does not say what it sends."""

        def declare(endpoint: Endpoint) -> Endpoint:
            self.append(Route(method, path, endpoint, answer or endpoint.__annotations__["return"] or dict))
            return endpoint

        return declare


def _read_query(request: web.Request, kind: type[msgspec.Struct]) -> Any:
    """A blank parameter is a missing one, unless `kind` says that it is a value like any other."""
    keeps_blanks = getattr(kind, "keeps_blanks", False)
    values: dict[str, Any] = {key: value for key, value in request.query.items() if value or keeps_blanks}
    for name, default in zip(kind.__struct_fields__, kind.__struct_defaults__, strict=True):
        if default == () and name in values:
            values[name] = request.query.getall(name)
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValidationError(f"bad query: {error}") from None


def _read_body(data: bytes, kind: Any) -> Any:
    try:
        # Windows tools save JSON with a byte-order mark, or as UTF-16.
        return msgspec.json.decode(data.decode(json.detect_encoding(data)), type=kind)
    except msgspec.ValidationError as error:
        raise ValidationError(str(error)[:1000]) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValidationError(f"the body must be JSON: {error}") from None


def describe(routes: list[Route]) -> dict[str, Any]:
    """The OpenAPI document."""
    components: dict[str, Any] = {}

    def schema(kind: Any) -> dict[str, Any]:
        (result,), found = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        components.update(found)
        return result

    def content(kind: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schema(kind)}}}

    paths: dict[str, dict[str, Any]] = {}
    for method, path, endpoint, answer in routes:
        kinds = endpoint.__annotations__
        query = msgspec.structs.fields(kinds["query"]) if "query" in kinds else ()
        parameters = [
            *(
                {"name": name, "in": "path", "required": True, "schema": schema(str)}
                for name in re.findall("{(.+?)}", path)
            ),
            {"name": "namespace", "in": "query", "schema": schema(str)},
            *({"name": field.name, "in": "query", "schema": schema(field.type)} for field in query),
        ]
        paths.setdefault(path, {})[method.lower()] = {
            "operationId": endpoint.__name__,
            "summary": endpoint.__doc__ or "",
            "parameters": parameters,
            "responses": {
                "200": {"description": "Done", **content(answer)},
                "default": {"description": "Refused", **content(Problem)},
            },
            **({"requestBody": {"required": True, **content(kinds["body"])}} if "body" in kinds else {}),
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "discovery-commons registry", "version": version("discovery-commons")},
        "paths": paths,
        "security": [{"token": []}, {}],
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
