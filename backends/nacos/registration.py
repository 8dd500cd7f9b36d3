"""What a registration may say to Nacos, and what Nacos cannot store."""

import re

from discovery.errors import ValidationError
from discovery.model import Registration, Status
from discovery.nacos.messages import DEFAULT_CLUSTER
from discovery.nacos.records import CLUSTER, RESERVED_KEYS, check_name, to_nacos

MAX_METADATA_LENGTH = 1024
CLUSTER_PATTERN = r"^[A-Za-z0-9-]{1,64}\Z"


class NacosRegistration(Registration, frozen=True, kw_only=True, gc=False):
    cluster: str | None = None
    """Callers see it as the metadata `nacos.cluster`."""
    persistent: bool = False
    """The entry stays until it is deregistered, and Nacos checks its port."""

    def __post_init__(self) -> None:
        Registration.__post_init__(self)
        if type(self.persistent) is not bool:
            raise ValidationError(f"persistent must be true or false; got {self.persistent!r:.80}")
        if self.cluster == DEFAULT_CLUSTER:
            self.metadata.pop(CLUSTER, None)
        elif self.cluster:
            self.metadata[CLUSTER] = _check_cluster(self.cluster)

    __hash__ = Registration.__hash__

    @property
    def ephemeral(self) -> bool:
        return not self.persistent


def check_registration(registration: Registration, default_group: str) -> None:
    if registration.service_id.startswith(f"{default_group}@@"):
        raise ValidationError(f"service_id must leave out {default_group}@@, which is the default group")
    check_name(registration.service_id, default_group)
    for key in registration.metadata.keys() & RESERVED_KEYS:
        raise ValidationError(f"metadata[{key!r}] is reserved: Nacos carries a field of the instance in it")
    _check_cluster(registration.metadata.get(CLUSTER, DEFAULT_CLUSTER))
    # With the longest status, or an entry could be accepted that cannot be taken out of service.
    stored = to_nacos(registration.replace(status=Status.OUT_OF_SERVICE)).metadata or {}
    length = sum(
        len(f"{key}{value}".encode("utf-16-le")) // 2 for key, value in stored.items()
    )  # as Java counts
    if length > MAX_METADATA_LENGTH:
        raise ValidationError(
            f"metadata has {length} characters, with the id and status that it carries;"
            f" Nacos' limit is {MAX_METADATA_LENGTH}"
        )


def _check_cluster(cluster: object) -> str:
    if not (isinstance(cluster, str) and re.match(CLUSTER_PATTERN, cluster)):
        raise ValidationError(f"cluster must be up to 64 letters, digits and hyphens; got {cluster!r:.80}")
    return cluster
