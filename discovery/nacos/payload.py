"""The envelope of every gRPC message: a type name, headers, and a body in JSON."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

GRPC_PORT_OFFSET = 1000
UNARY_METHOD = "/Request/request"
STREAM_METHOD = "/BiRequestStream/requestBiStream"
TOKEN_HEADER = "accessToken"


def _payload_class() -> Any:
    """Described here, in a pool of our own: generated code is tied to a protobuf version, and would
    collide with the official SDK's in a process that loads both."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="nacos.proto", syntax="proto3")
    metadata = file.message_type.add(name="Metadata")
    header = metadata.nested_type.add(name="HeadersEntry", options={"map_entry": True})
    header.field.add(name="key", number=1, type=field.TYPE_STRING)
    header.field.add(name="value", number=2, type=field.TYPE_STRING)
    metadata.field.add(name="type", number=3, type=field.TYPE_STRING)
    metadata.field.add(name="headers", number=7, type_name="HeadersEntry", label=field.LABEL_REPEATED)
    metadata.field.add(name="client_ip", number=8, type=field.TYPE_STRING)
    file.message_type.add(name="Any").field.add(name="value", number=2, type=field.TYPE_BYTES)
    payload = file.message_type.add(name="Payload")
    payload.field.add(name="metadata", number=2, type_name="Metadata")
    payload.field.add(name="body", number=3, type_name="Any")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Payload"))


_Payload = _payload_class()


class Envelope(NamedTuple):
    type: str
    body: bytes
    headers: Mapping[str, str]


def pack(message: msgspec.Struct, token: str | None = None, client_ip: str = "", name: str = "") -> bytes:
    """`name` is the message's type, if that is not the name of its class."""
    payload = _Payload()
    payload.metadata.type = name or type(message).__name__
    payload.body.value = msgspec.json.encode(message)
    payload.metadata.client_ip = client_ip
    if token:
        payload.metadata.headers[TOKEN_HEADER] = token
    return bytes(payload.SerializeToString())


def unpack(data: bytes) -> Envelope:
    """Raises `msgspec.DecodeError`, as reading the body does."""
    try:
        payload = _Payload.FromString(data)
    except DecodeError:
        raise msgspec.DecodeError("the message is not a Nacos payload") from None
    return Envelope(payload.metadata.type, payload.body.value, payload.metadata.headers)
