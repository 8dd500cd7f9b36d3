"""The bodies of Nacos' messages, each under Nacos' own name for it.

Clients and servers differ over whether they send null or leave a field out, so most fields take both.
"""

import enum
import hashlib
import re
from typing import Self

import msgspec

from discovery.errors import ValidationError

DEFAULT_GROUP = "DEFAULT_GROUP"
DEFAULT_CLUSTER = "DEFAULT"
PERSISTENT_BY_GRPC = "supportPersistentInstanceByGrpc"
EVERY_STATUS_LABEL = "discovery.every-status"
"""A connection with this label asks our door for the instances that Nacos would withhold, too."""

REGISTER = "registerInstance"
DEREGISTER = "deregisterInstance"
BATCH_REGISTER = "batchRegisterInstance"


class Code(enum.IntEnum):
    OK = 200
    STARTING = 300
    NO_SUCH_CONFIG = 300
    UNREGISTERED = 301
    NO_HANDLER = 302
    BAD_PARAMETER = 400
    CONFIG_BEING_WRITTEN = 400
    DENIED = 403
    FAILED = 500
    UNPARSABLE = 502
    THROTTLED = 503


class Body(msgspec.Struct, kw_only=True, rename="camel", gc=False):
    pass


class Request(Body, kw_only=True):
    request_id: str | None = ""


class Response(Body, kw_only=True):
    result_code: int = Code.OK
    error_code: int = 0
    message: str | None = ""
    request_id: str | None = ""

    @classmethod
    def failure(cls, code: Code, message: str) -> Self:
        return cls(result_code=Code.FAILED, error_code=code, message=message)


class ErrorResponse(Response):
    pass


# The connection


class ServerCheckRequest(Request):
    pass


class ServerCheckResponse(Response, kw_only=True):
    connection_id: str | None = None
    support_ability_negotiation: bool = False


class ConnectionSetupRequest(Request, kw_only=True):
    client_version: str | None = None
    tenant: str | None = None
    labels: dict[str, str | None] | None = None
    ability_table: dict[str, bool] | None = None


class SetupAckRequest(Request, kw_only=True):
    ability_table: dict[str, bool] | None = None


class HealthCheckRequest(Request):
    pass


class HealthCheckResponse(Response):
    pass


class ClientDetectionRequest(Request):
    pass


class ClientDetectionResponse(Response):
    pass


class ConnectResetRequest(Request, kw_only=True):
    server_ip: str | None = None
    server_port: str | None = None


class ConnectResetResponse(Response):
    pass


# Naming


class Instance(Body, kw_only=True):
    ip: str
    port: int
    instance_id: str | None = None
    weight: float = 1.0
    healthy: bool = True
    enabled: bool = True
    ephemeral: bool = True
    cluster_name: str | None = None
    service_name: str | None = None
    metadata: dict[str, str | None] | None = None


class ServiceInfo(Body, kw_only=True):
    name: str
    group_name: str | None = None
    clusters: str | None = ""
    hosts: list[msgspec.Raw] | None = None
    """Each is an `Instance`, read and written apart: one may be malformed, and most have not changed."""
    cache_millis: int = 10_000
    last_ref_time: int = 0
    checksum: str | None = ""
    reach_protection_threshold: bool = False


class NamingRequest(Request, kw_only=True):
    namespace: str | None = None
    group_name: str | None = None
    service_name: str | None = None


class InstanceRequest(NamingRequest, kw_only=True):
    type: str
    instance: Instance


class PersistentInstanceRequest(InstanceRequest):
    pass


class InstanceResponse(Response, kw_only=True):
    type: str | None = None


class BatchInstanceRequest(NamingRequest, kw_only=True):
    type: str
    instances: list[Instance]


class BatchInstanceResponse(InstanceResponse):
    pass


class ServiceQueryRequest(NamingRequest, kw_only=True):
    cluster: str | None = ""
    healthy_only: bool | None = False


class QueryServiceResponse(Response, kw_only=True):
    service_info: ServiceInfo


class SubscribeServiceRequest(NamingRequest, kw_only=True):
    subscribe: bool = False
    clusters: str | None = ""


class SubscribeServiceResponse(Response, kw_only=True):
    service_info: ServiceInfo


class NotifySubscriberRequest(Request, kw_only=True):
    service_info: ServiceInfo


class NotifySubscriberResponse(Response):
    pass


class ServiceListRequest(NamingRequest, kw_only=True):
    page_no: int = 1
    page_size: int = 2**31 - 1


class ServiceListResponse(Response, kw_only=True):
    count: int = 0
    service_names: list[str] | None = None


# Configuration


class ConfigKey(Body, kw_only=True):
    data_id: str
    group: str | None = None
    tenant: str | None = ""


class ConfigListenContext(ConfigKey, kw_only=True):
    md5: str | None = ""


class ConfigRequest(Request, kw_only=True):
    data_id: str
    group: str | None = None
    tenant: str | None = ""


class ConfigQueryRequest(ConfigRequest):
    pass


class ConfigQueryResponse(Response, kw_only=True):
    content: str | None = ""
    md5: str | None = ""
    content_type: str | None = ""
    encrypted_data_key: str | None = ""
    last_modified: int = 0


class ConfigPublishRequest(ConfigRequest, kw_only=True):
    content: str
    cas_md5: str | None = None
    addition_map: dict[str, str | None] | None = None


class ConfigPublishResponse(Response):
    pass


class ConfigRemoveRequest(ConfigRequest):
    pass


class ConfigRemoveResponse(Response):
    pass


class ConfigBatchListenRequest(Request, kw_only=True):
    listen: bool = True
    config_listen_contexts: list[ConfigListenContext] = []


class ConfigChangeBatchListenResponse(Response, kw_only=True):
    changed_configs: list[ConfigKey] | None = None


class ConfigChangeNotifyRequest(ConfigRequest):
    pass


class ConfigChangeNotifyResponse(Response):
    pass


def content_md5(content: str) -> str:
    """How Nacos names one version of a configuration entry."""
    return hashlib.md5(content.encode(), usedforsecurity=False).hexdigest()


def check_config_key(data_id: str, group: str) -> None:
    for field, value, limit in (("data_id", data_id, 256), ("group", group, 128)):
        if not (isinstance(value, str) and re.fullmatch(rf"[\w:.$-]{{1,{limit}}}", value)):
            raise ValidationError(
                f"{field} must be up to {limit} letters, digits and _ - . : $; got {value!r:.80}"
            )
