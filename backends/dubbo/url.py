"""Dubbo's service keys, and the URLs that it uses as node names."""

from typing import NamedTuple, Self
from urllib.parse import quote_plus, unquote_plus

import msgspec

from discovery.model import join_address

ANY = "*"
ANY_HOST = "0.0.0.0"


def java_encode(text: str) -> str:
    """As `java.net.URLEncoder`."""
    return quote_plus(text, safe="*", errors="replace").replace("~", "%7E")


class ServiceKey(NamedTuple):
    group: str
    interface: str
    version: str

    @classmethod
    def parse(cls, text: str) -> Self:
        group, _, rest = text.rpartition("/")
        interface, _, version = rest.partition(":")
        return cls(group, interface, version)

    def __str__(self) -> str:
        group, interface, version = self
        return f"{group and group + '/'}{interface}{version and ':' + version}"

    def covers(self, other: "ServiceKey") -> bool:
        """A consumer may ask for any version, any group, or one of several groups."""
        return self.version in (ANY, other.version) and (
            self.group in (ANY, other.group) or other.group in self.group.split(",")
        )


class DubboUrl(msgspec.Struct, frozen=True, gc=False):
    protocol: str
    host: str
    port: int
    """0 if there is none."""
    path: str
    parameters: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> Self:
        location, _, query = text.partition("?")
        protocol, separator, rest = location.partition("://")
        if not separator:
            raise ValueError("it is not a URL")
        authority, _, path = rest.partition("/")
        # Dubbo encodes a URL as a whole, and nothing inside it.
        parameters = dict(pair.partition("=")[::2] for pair in query.split("&") if pair)
        return cls(protocol.lower(), *split_address(authority.rpartition("@")[2]), path, parameters)

    @classmethod
    def from_node_name(cls, name: str) -> Self:
        return cls.parse(unquote_plus(name))

    @property
    def node_name(self) -> str:
        return java_encode(str(self))

    @property
    def address(self) -> str:
        address = join_address(self.host, self.port)
        return address if self.port else address.removesuffix(":0")

    @property
    def key(self) -> ServiceKey:
        get = self.parameters.get
        return ServiceKey(get("group", ""), get("interface") or self.path, get("version", ""))

    def __str__(self) -> str:
        query = "&".join(map("=".join, self.parameters.items()))
        return f"{self.protocol}://{self.address}/{self.path}?{query}"


def split_address(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not colon or address.endswith("]"):
        host, port = address, ANY
    return host.strip("[]"), 0 if port == ANY else int(port)


def flag(parameters: dict[str, str], name: str, default: bool) -> bool:
    return value.lower() == "true" if (value := parameters.get(name)) else default


def number(parameters: dict[str, str], name: str, default: int) -> int:
    try:
        return int(parameters.get(name, default))
    except ValueError:
        return default
