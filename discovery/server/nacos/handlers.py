"""Nacos' requests over gRPC, as a table of handlers."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple, get_type_hints

import msgspec

from discovery.errors import ValidationError
from discovery.nacos import messages as m
from discovery.protocol import LimitError
from discovery.server.access import Caller
from discovery.server.state import ServiceKey

from .configs import ConfigKey, Configs, config_key
from .connection import Connection
from .naming import Naming, service_key

if TYPE_CHECKING:
    from discovery.server.app import Server


class Call(NamedTuple):
    server: "Server"
    naming: Naming
    configs: Configs
    connection: Connection
    caller: Caller


class Handler(NamedTuple):
    decode: Callable[[bytes], m.Request]
    handle: Callable[[Call, Any], Awaitable[m.Response]]
    response_name: str


HANDLERS: dict[str, Handler] = {}


def handler(function: Callable[[Call, Any], Awaitable[m.Response]]) -> None:
    """The annotations say which request it takes, and which response it gives."""
    kinds = get_type_hints(function)
    decode = msgspec.json.Decoder(kinds["request"]).decode
    HANDLERS[kinds["request"].__name__] = Handler(decode, function, kinds["return"].__name__)


def _service(request: m.NamingRequest) -> ServiceKey:
    return service_key(request.namespace, request.group_name, request.service_name)


def _config(request: m.ConfigRequest | m.ConfigKey) -> ConfigKey:
    return config_key(request.tenant, request.group, request.data_id)


def _check_type(given: str, *known: str) -> str:
    if given not in known:
        raise ValidationError(f"type must be {' or '.join(known)}; got {given!r:.80}")
    return given


# Naming


@handler
async def _instance(call: Call, request: m.InstanceRequest) -> m.InstanceResponse:
    """Deregistering empties the connection's slot, whichever address it names."""
    joins = _check_type(request.type, m.REGISTER, m.DEREGISTER) == m.REGISTER
    call.naming.fill_slot(
        call.caller, call.connection, _service(request), [request.instance] if joins else []
    )
    return m.InstanceResponse(type=request.type)


@handler
async def _batch(call: Call, request: m.BatchInstanceRequest) -> m.BatchInstanceResponse:
    _check_type(request.type, m.BATCH_REGISTER)
    call.naming.fill_slot(call.caller, call.connection, _service(request), request.instances)
    return m.BatchInstanceResponse(type=request.type)


@handler
async def _persistent(call: Call, request: m.PersistentInstanceRequest) -> m.InstanceResponse:
    joins = _check_type(request.type, m.REGISTER, m.DEREGISTER) == m.REGISTER
    await (call.naming.persist if joins else call.naming.forget)(
        call.caller, _service(request), request.instance
    )
    return m.InstanceResponse(type=request.type)


@handler
async def _query(call: Call, request: m.ServiceQueryRequest) -> m.QueryServiceResponse:
    info = call.naming.query(
        call.caller,
        _service(request),
        request.cluster or "",
        healthy_only=bool(request.healthy_only),
        every_status=call.connection.every_status,
    )
    return m.QueryServiceResponse(service_info=info)


@handler
async def _list(call: Call, request: m.ServiceListRequest) -> m.ServiceListResponse:
    count, names = call.naming.names(call.caller, request)
    return m.ServiceListResponse(count=count, service_names=names)


@handler
async def _subscribe(call: Call, request: m.SubscribeServiceRequest) -> m.SubscribeServiceResponse:
    key, clusters = _service(request), request.clusters or ""
    if request.subscribe:
        info = call.naming.subscribe(call.caller, call.connection, key, clusters)
    else:
        call.naming.unsubscribe(call.connection, key, clusters)
        info = call.naming.query(call.caller, key, clusters, healthy_only=False)
    return m.SubscribeServiceResponse(service_info=info)


# Configuration


@handler
async def _query_config(call: Call, request: m.ConfigQueryRequest) -> m.ConfigQueryResponse:
    if not (config := call.configs.get(call.caller, _config(request))):
        return m.ConfigQueryResponse.failure(m.Code.NO_SUCH_CONFIG, "config data not exist")
    return m.ConfigQueryResponse(
        content=config.content,
        md5=config.md5,
        content_type=config.type,
        encrypted_data_key=config.encrypted_data_key,
        last_modified=int(config.modified * 1000),
    )


@handler
async def _publish_config(call: Call, request: m.ConfigPublishRequest) -> m.ConfigPublishResponse:
    extras = request.addition_map or {}
    if await call.configs.publish(call.caller, _config(request), request.content, request.cas_md5, extras):
        return m.ConfigPublishResponse()
    return m.ConfigPublishResponse.failure(m.Code.FAILED, "the entry's md5 is not casMd5")


@handler
async def _remove_config(call: Call, request: m.ConfigRemoveRequest) -> m.ConfigRemoveResponse:
    await call.configs.remove(call.caller, _config(request))
    return m.ConfigRemoveResponse()


@handler
async def _listen(call: Call, request: m.ConfigBatchListenRequest) -> m.ConfigChangeBatchListenResponse:
    changed = []
    for context in request.config_listen_contexts:
        key = _config(context)
        # In the client's own words: the public namespace is "" to some, and "public" to others.
        words: dict[str, Any] = {"data_id": context.data_id, "group": key[1], "tenant": context.tenant or ""}
        if listener := call.connection.configs.pop(key, None):
            call.configs.unlisten(key, listener)
        if request.listen:
            if call.configs.is_outdated(call.caller, key, context.md5):
                changed.append(m.ConfigKey(**words))
            _add_listener(call, key, words)
    return m.ConfigChangeBatchListenResponse(changed_configs=changed)


def _add_listener(call: Call, key: ConfigKey, words: dict[str, Any]) -> None:
    connection, limit = call.connection, call.server.options.limits.subscriptions
    if len(connection.configs) >= limit:
        raise LimitError(f"a connection listens to at most {limit} configuration entries")
    connection.configs[key] = lambda: connection.push(key, lambda: m.ConfigChangeNotifyRequest(**words))
    call.configs.listen(key, connection.configs[key])
