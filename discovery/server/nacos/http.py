"""Nacos' HTTP port: logging in, and version 1 of its naming and configuration APIs."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, quote

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from discovery.errors import AuthError, DiscoveryError, NotRegisteredError, ValidationError
from discovery.model import check_metadata
from discovery.nacos import messages as m
from discovery.nacos.payload import TOKEN_HEADER
from discovery.nacos.records import split_name
from discovery.protocol import LimitError, Problem
from discovery.server.access import Caller
from discovery.server.doors.guard import identify, json_response, public
from discovery.server.state import ServiceKey

from .configs import ConfigKey, Configs, config_key
from .naming import Naming, nacos_instance, registration, service_key
from .overrides import Overrides

if TYPE_CHECKING:
    from discovery.server.app import Server

T = TypeVar("T")

PREFIX = "/nacos/"
TOKEN_SECONDS = 18_000
BEAT_MILLISECONDS = 5_000
BEAT_TIMEOUT_MILLISECONDS = 15_000
POLL_MILLISECONDS = 1_000
"""How often a 1.x client asks for a list. It gets no push, and has to learn of a drain in time."""
MAX_WAIT_MILLISECONDS = 120_000
BEAT_OK, BEAT_UNKNOWN = 10200, 20404


class Call(NamedTuple):
    request: web.Request
    caller: Caller
    params: dict[str, str]
    """From the query and the form."""

    def get(self, name: str, kind: type[T]) -> T | None:
        if not (text := self.params.get(name)):
            return None
        try:
            if kind in (bool, int, float):
                return msgspec.convert(text, kind, strict=False)
            return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValidationError(f"bad {name}: {error}") from None

    @property
    def service(self) -> ServiceKey:
        group, name = split_name(self.params.get("serviceName", ""), self.params.get("groupName", ""))
        return service_key(self.params.get("namespaceId"), group, name)

    @property
    def metadata(self) -> dict[str, str]:
        text = self.params.get("metadata", "")
        if "=" in text and not text.lstrip().startswith("{"):  # Nacos' other form: a=1,b=2
            return {name: value for name, _, value in (pair.partition("=") for pair in text.split(","))}
        return check_metadata(self.get("metadata", dict[str, Any]) or {})

    @property
    def enabled(self) -> bool | None:
        return self.get("enabled" if "enabled" in self.params else "enable", bool)

    @property
    def instance(self) -> m.Instance:
        weight = self.get("weight", float)
        return m.Instance(
            ip=self.params.get("ip", ""),
            port=self.get("port", int) or 0,
            weight=1.0 if weight is None else weight,
            healthy=self.get("healthy", bool) is not False,
            enabled=self.enabled is not False,
            ephemeral=self.get("ephemeral", bool) is not False,
            cluster_name=self.params.get("clusterName") or self.params.get("cluster"),
            metadata=dict(self.metadata),
        )

    @property
    def config(self) -> ConfigKey:
        return config_key(self.params.get("tenant"), self.params.get("group"), self.params.get("dataId", ""))


class _Beat(msgspec.Struct):
    ip: str
    port: int
    cluster: str | None = None
    weight: float = 1.0
    metadata: dict[str, str | None] | None = None


class HttpDoor:
    """Its routes share the server's app. Each port answers only its own."""

    def __init__(self, server: "Server", port: int, naming: Naming, configs: Configs) -> None:
        self._server, self._operations, self._naming, self._configs = (
            server,
            server.operations,
            naming,
            configs,
        )
        self._overrides = Overrides(server)
        routes: dict[str, Callable[[Call], Awaitable[object]]] = {
            "POST v1/auth/login": self._log_in,
            "POST v1/auth/users/login": self._log_in,
            "POST v3/auth/user/login": self._log_in,
            "POST v1/ns/instance": self._register,
            "PUT v1/ns/instance": self._update,
            "DELETE v1/ns/instance": self._deregister,
            "GET v1/ns/instance": self._detail,
            "PUT v1/ns/instance/beat": self._beat,
            "GET v1/ns/instance/list": self._instances,
            "GET v1/ns/service/list": self._services,
            "GET v1/ns/operator/metrics": self._status,
            "GET v1/cs/configs": self._get_config,
            "POST v1/cs/configs": self._publish_config,
            "DELETE v1/cs/configs": self._remove_config,
            "POST v1/cs/configs/listener": self._await_configs,
        }
        for route, endpoint in routes.items():
            method, path = route.split()
            server.app.router.add_route(method, PREFIX + path, self._guarded(endpoint))

        @web.middleware
        async def own_routes(request: web.Request, handler: Handler) -> web.StreamResponse:
            if (request.get_extra_info("sockname", (None, None))[1] == port) != request.path.startswith(
                PREFIX
            ):
                raise web.HTTPNotFound
            return await handler(request)

        server.app.middlewares.insert(0, own_routes)

    def _guarded(self, endpoint: Callable[[Call], Awaitable[object]]) -> Handler:
        @public  # to the server's guard, which knows neither Nacos' place for a token nor its errors
        async def handler(request: web.Request) -> web.StreamResponse:
            try:
                self._operations.check_ready()
                params = await _read_params(request)
                token = params.get(TOKEN_HEADER) or request.headers.get(TOKEN_HEADER)
                if endpoint == self._log_in:
                    token = params.get("password")
                caller = identify(self._server.tokens, request.headers, request.remote or "", token)
                result = await endpoint(Call(request, caller, params))
            except DiscoveryError as error:
                status = 403 if isinstance(error, AuthError) else Problem.of(error).http_status
                return _text(str(error), status)
            if isinstance(result, web.Response):
                return result
            return _text(result) if isinstance(result, str) else json_response(result)

        return handler

    async def _log_in(self, call: Call) -> object:
        """The password is one of our tokens. It serves as the access token, which every node then accepts."""
        token = call.params.get("password") if call.caller.digest else None
        return {TOKEN_HEADER: token or "open", "tokenTtl": TOKEN_SECONDS, "globalAdmin": False}

    async def _status(self, call: Call) -> object:
        return {"status": "UP"}

    # Naming

    async def _register(self, call: Call) -> str:
        if (instance := call.instance).ephemeral:
            await self._lease(call, instance)
        else:
            await self._naming.persist(call.caller, call.service, instance)
        return "ok"

    async def _lease(self, call: Call, instance: m.Instance) -> None:
        record = registration(call.service, instance)
        ttl = _milliseconds(record.metadata, "preserved.heart.beat.timeout", BEAT_TIMEOUT_MILLISECONDS)
        await self._operations.lease(call.caller, call.service[0], [record], ttl / 1000)

    def _key(self, call: Call, instance: m.Instance) -> tuple[str, str, str]:
        return *call.service, self._naming.id_of(call.service, instance)

    async def _update(self, call: Call) -> str:
        key = self._key(call, call.instance)
        await self._overrides.update(call.caller, key, call.enabled, call.get("weight", float), call.metadata)
        return "ok"

    async def _deregister(self, call: Call) -> str:
        if (instance := call.instance).ephemeral:
            await self._operations.revoke(call.caller, self._key(call, instance))
        else:
            await self._naming.forget(call.caller, call.service, instance)
        return "ok"

    async def _beat(self, call: Call) -> object:
        """A full beat registers an instance that is missing. A light one has only the address."""
        if beat := call.get("beat", _Beat):
            instance = m.Instance(
                ip=beat.ip,
                port=beat.port,
                weight=beat.weight,
                cluster_name=beat.cluster,
                metadata=beat.metadata,
            )
        else:
            instance = call.instance
        code, ttl = BEAT_OK, BEAT_TIMEOUT_MILLISECONDS / 1000
        try:
            ttl = await self._operations.renew(call.caller, self._key(call, instance))
        except NotRegisteredError:
            if beat:
                await self._lease(call, instance)
            else:
                code = BEAT_UNKNOWN
        interval = min(BEAT_MILLISECONDS, int(ttl * 1000 / 3))
        return {"code": code, "clientBeatInterval": interval, "lightBeatEnabled": True}

    async def _detail(self, call: Call) -> object:
        service = self._operations.query(call.caller, *call.service)
        if not (entry := service.entries.get(self._key(call, call.instance)[2])):
            raise NotRegisteredError(f"{service.name!r} has no instance at that address")
        record = nacos_instance(entry)
        return {**msgspec.to_builtins(record), "service": record.service_name}

    async def _instances(self, call: Call) -> object:
        clusters, healthy_only = call.params.get("clusters", ""), bool(call.get("healthyOnly", bool))
        info = self._naming.query(call.caller, call.service, clusters, healthy_only=healthy_only)
        info.name, info.cache_millis = f"{info.group_name}@@{info.name}", POLL_MILLISECONDS
        return info

    async def _services(self, call: Call) -> object:
        request = m.ServiceListRequest(
            namespace=call.params.get("namespaceId"),
            group_name=call.params.get("groupName"),
            page_no=call.get("pageNo", int) or 1,
            page_size=call.get("pageSize", int) or 2**31 - 1,
        )
        count, names = self._naming.names(call.caller, request)
        return {"count": count, "doms": names}

    # Configuration

    async def _get_config(self, call: Call) -> object:
        if not (config := self._configs.get(call.caller, call.config)):
            raise NotRegisteredError("config data not exist")
        response = _text(config.content)
        response.headers.update({"Content-MD5": config.md5, "Config-Type": quote(config.type)})
        if config.encrypted_data_key:
            response.headers["Encrypted-Data-Key"] = quote(config.encrypted_data_key, safe="")
        return response

    async def _publish_config(self, call: Call) -> str:
        headers, content = call.request.headers, call.params.get("content", "")
        extras = {"betaIps": headers.get("betaIps"), **call.params}
        cas_md5 = headers.get("casMd5") or call.params.get("casMd5")
        return (
            "true"
            if await self._configs.publish(call.caller, call.config, content, cas_md5, extras)
            else "false"
        )

    async def _remove_config(self, call: Call) -> str:
        await self._configs.remove(call.caller, call.config)
        return "true"

    async def _await_configs(self, call: Call) -> str:
        """A long poll. Each item is `dataId ^B group ^B md5 [^B tenant] ^A`; the answer's have no md5."""
        wanted: dict[ConfigKey, list[str]] = {}
        for item in filter(None, call.params.get("Listening-Configs", "").split("\x01")):
            if len(fields := item.split("\x02")) not in (3, 4):
                raise ValidationError("each of Listening-Configs must have a dataId, a group and an md5")
            wanted[config_key("".join(fields[3:]), fields[1], fields[0])] = fields
        if len(wanted) > (limit := self._server.options.limits.subscriptions):
            raise LimitError(f"a connection listens to at most {limit} configuration entries")

        def changed() -> str:
            found = [
                each for key, each in wanted.items() if self._configs.is_outdated(call.caller, key, each[2])
            ]
            return quote("".join("\x02".join(each[:2] + each[3:]) + "\x01" for each in found))

        headers = call.request.headers
        if not changed() and headers.get("Long-Pulling-Timeout-No-Hangup") != "true":
            wait = min(_milliseconds(headers, "Long-Pulling-Timeout", 0), MAX_WAIT_MILLISECONDS)
            woken = asyncio.Event()
            with contextlib.ExitStack() as stack, contextlib.suppress(TimeoutError):
                for key in wanted:
                    self._configs.listen(key, woken.set)
                    stack.callback(self._configs.unlisten, key, woken.set)
                await asyncio.wait_for(woken.wait(), (wait - 500) / 1000)  # ahead of the client's own timeout
            self._server.tokens.confirm(call.caller)
        return changed()


async def _read_params(request: web.Request) -> dict[str, str]:
    params = dict(request.query)
    if request.content_type == "application/x-www-form-urlencoded":
        params.update(parse_qsl((await request.read()).decode(), errors="strict"))
    return params


def _milliseconds(values: Mapping[str, str], name: str, default: int) -> int:
    text = values.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 10 else default


def _text(text: str, status: int = 200) -> web.Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return web.Response(text=text, status=status, headers=headers)
