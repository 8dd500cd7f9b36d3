"""Which URL hosts are services, and which service each means."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Sequence

from discovery.errors import NoInstancesError

# `localhost`, an IPv6 address, or an IPv4 address written as one number.
_ADDRESS = re.compile(r"localhost|.*:.*|\d+|0x[\da-f]+").fullmatch


def host_rule(balanced_hosts: Sequence[str], plain_hosts: Sequence[str]) -> Callable[[str], bool]:
    """A test of whether a lower-case host, in a URL with no port, names a service."""

    def listed(host: str, patterns: Sequence[str]) -> bool:
        return any(fnmatch.fnmatchcase(host, pattern.lower()) for pattern in patterns)

    @functools.lru_cache(maxsize=4096)
    def is_service(host: str) -> bool:
        if not host or listed(host, plain_hosts):
            return False
        return listed(host, balanced_hosts) or not ("." in host or _ADDRESS(host))

    return is_service


def name_for(host: str, names: Iterable[str]) -> str:
    """A URL's host has lost its case: it means the exact name, else the only one that differs in case."""
    same = sorted({name for name in names if name.lower() == host})
    if not same or host in same:
        return host
    if len(same) > 1:
        raise NoInstancesError(
            f"the host {host!r} could mean any of the services {', '.join(map(repr, same))}"
        )
    return same[0]
