"""Between Nacos' names and instances, and ours. What Nacos has no field for travels in metadata."""

import re

from discovery.errors import ValidationError
from discovery.model import ServiceInstance, Status
from discovery.nacos.messages import DEFAULT_CLUSTER, DEFAULT_GROUP, Instance

CLUSTER = "nacos.cluster"
SECURE = "secure"  # as Spring reads it
ID = "discovery.id"
SCHEME = "discovery.scheme"
STATUS = "discovery.status"
WEIGHT = "discovery.weight"
RESERVED_KEYS = (SECURE, ID, SCHEME, STATUS, WEIGHT)

GROUP_PATTERN = r"^[A-Za-z0-9_:.-]{1,128}\Z"
_is_group = re.compile(GROUP_PATTERN).match


def join_name(group: str | None, name: str, default_group: str = DEFAULT_GROUP) -> str:
    return name if (group or DEFAULT_GROUP) == default_group else f"{group or DEFAULT_GROUP}@@{name}"


def split_name(service_id: str, default_group: str = DEFAULT_GROUP) -> tuple[str, str]:
    """The group and the bare name."""
    group, separator, name = service_id.partition("@@")
    return (group, name) if separator else (default_group, service_id)


def check_name(service_id: str, default_group: str = DEFAULT_GROUP) -> tuple[str, str]:
    """As `split_name`, for a name that Nacos may not be able to hold."""
    group, name = split_name(service_id, default_group)
    if not _is_group(group) or not name or name.startswith("@") or "@@" in name or not name.isprintable():
        raise ValidationError(f"service_id must be name or group@@name for Nacos; got {service_id!r:.80}")
    return group, name


def to_nacos(
    instance: ServiceInstance, *, ephemeral: bool = True, cluster: str = DEFAULT_CLUSTER
) -> Instance:
    """An instance that is not `UP` gets the weight 0, which Nacos' clients never choose.

    Neither of Nacos' flags would do alone: it hides a disabled instance, and reports unhealthy ones as
    healthy when too few others are left.
    """
    metadata: dict[str, str | None] = dict(instance.metadata)
    cluster = metadata.pop(CLUSTER, None) or cluster
    weight = instance.weight
    if instance.instance_id != f"{instance.service_id}-{instance.host}-{instance.port}":
        metadata[ID] = instance.instance_id
    if instance.secure:
        metadata[SECURE] = "true"
    if instance.scheme not in ("http", "https"):
        metadata[SCHEME] = instance.scheme
    if instance.status is not Status.UP:
        metadata[STATUS], metadata[WEIGHT], weight = instance.status.value, repr(weight), 0.0
    return Instance(
        ip=instance.host,
        port=instance.port,
        weight=weight,
        healthy=instance.status in (Status.UP, Status.OUT_OF_SERVICE),
        ephemeral=ephemeral,
        cluster_name=cluster,
        metadata=metadata,
    )


def from_nacos(service_id: str, instance: Instance) -> ServiceInstance:
    """Raises `ValidationError` for one that cannot be called."""
    metadata = {key: value for key, value in (instance.metadata or {}).items() if value is not None}
    if instance.cluster_name and instance.cluster_name != DEFAULT_CLUSTER:
        metadata[CLUSTER] = instance.cluster_name
    status = Status(metadata.pop(STATUS, Status.UP))
    if not instance.enabled:
        status = Status.OUT_OF_SERVICE
    elif not instance.healthy and status is Status.UP:
        status = Status.DOWN
    try:
        weight = float(metadata.pop(WEIGHT, instance.weight))
    except ValueError:
        raise ValidationError(f"metadata[{WEIGHT!r}] must be a number") from None
    return ServiceInstance(
        service_id=service_id,
        host=instance.ip,
        port=instance.port,
        instance_id=metadata.pop(ID, ""),
        secure=metadata.pop(SECURE, "").lower() == "true",
        scheme=metadata.pop(SCHEME, ""),
        metadata=metadata,
        weight=weight,
        status=status,
    )
