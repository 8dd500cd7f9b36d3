"""The fields of etcd's v3 API that the cluster uses. Generated code would tie us to one protobuf version."""

from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# message -> field -> (number, type); a trailing * marks a list
_MESSAGES = {
    "Header": {"revision": (3, "int64")},
    "KeyValue": {"key": (1, "bytes"), "revision": (3, "int64"), "value": (5, "bytes"), "lease": (6, "int64")},
    "Range": {
        "key": (1, "bytes"),
        "end": (2, "bytes"),
        "limit": (3, "int64"),
        "revision": (4, "int64"),
        "keys_only": (8, "bool"),
    },
    "RangeReply": {"header": (1, "Header"), "items": (2, "KeyValue*"), "more": (3, "bool")},
    "Put": {"key": (1, "bytes"), "value": (2, "bytes"), "lease": (3, "int64")},
    "Delete": {"key": (1, "bytes")},
    "DeleteReply": {"deleted": (2, "int64")},
    "Compare": {
        "target": (2, "int32"),
        "key": (3, "bytes"),
        "revision": (6, "int64"),
        "lease": (8, "int64"),
    },
    "Operation": {"put": (2, "Put"), "delete": (3, "Delete"), "txn": (4, "Txn")},
    "OperationReply": {"put": (2, "Reply"), "delete": (3, "DeleteReply"), "txn": (4, "TxnReply")},
    "Txn": {"conditions": (1, "Compare*"), "operations": (2, "Operation*")},
    "TxnReply": {"header": (1, "Header"), "succeeded": (2, "bool"), "replies": (3, "OperationReply*")},
    "Compact": {"revision": (1, "int64")},
    "WatchCreate": {"key": (1, "bytes"), "end": (2, "bytes"), "revision": (3, "int64")},
    "Watch": {"create": (1, "WatchCreate")},
    "Event": {"deleted": (1, "bool"), "item": (2, "KeyValue")},
    "WatchReply": {
        "canceled": (4, "bool"),
        "compacted": (5, "int64"),
        "reason": (6, "string"),
        "events": (11, "Event*"),
    },
    "Grant": {"ttl": (1, "int64"), "id": (2, "int64")},
    "Lease": {"id": (1, "int64")},
    "LeaseReply": {"ttl": (3, "int64"), "granted": (4, "int64")},
    "Login": {"name": (1, "string"), "password": (2, "string")},
    "LoginReply": {"token": (2, "string")},
    "Reply": {"header": (1, "Header")},
}

COMPARE_REVISION, COMPARE_LEASE = 2, 4


def _classes() -> SimpleNamespace:
    described = descriptor_pb2.FieldDescriptorProto
    # In proto2 a zero that was set is sent, as the members of etcd's `oneof`s must be.
    file = descriptor_pb2.FileDescriptorProto(name="etcd.proto", syntax="proto2")
    for message, fields in _MESSAGES.items():
        add_field = file.message_type.add(name=message).field.add
        for name, (number, kind) in fields.items():
            label = described.LABEL_REPEATED if kind.endswith("*") else described.LABEL_OPTIONAL
            if kind.islower():
                add_field(name=name, number=number, label=label, type=f"TYPE_{kind.upper()}")
            else:
                add_field(name=name, number=number, label=label, type_name=kind.rstrip("*"))
    return SimpleNamespace(**message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


pb = _classes()
