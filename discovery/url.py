"""Registry URLs: `scheme[+tls]://[user:password@]host[:port][,host[:port]...][/path][?option=value]`."""

import re
from typing import TYPE_CHECKING, Self, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec

from discovery.errors import ConfigurationError
from discovery.model import join_address

if TYPE_CHECKING:
    import ssl

    from discovery.settings import Settings

Options = TypeVar("Options", bound=msgspec.Struct)

# A URL's own value of these wins over the setting, so that each registry of several can have its own.
_SHARED_WITH_SETTINGS = ("username", "password", "token", "namespace", "ca_file", "cert_file", "key_file")


class RegistryUrl(msgspec.Struct, frozen=True, kw_only=True):
    """Where one registry is, and how to log in. Its text form holds no secret."""

    scheme: str
    hosts: tuple[tuple[str, int | None], ...] = ()
    path: str = ""
    namespace: str
    tls: bool = False
    username: str | None = None
    password: str | None = None
    token: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    order: int = 0
    options: dict[str, str] = {}

    @classmethod
    def parse(cls, text: str, settings: "Settings") -> Self:
        try:
            scheme, separator, rest = text.strip().partition("://")
            if not separator or not re.fullmatch(r"[A-Za-z][\w+.-]*", scheme):
                raise ValueError("it must start with a scheme, as in native://127.0.0.1:7750")
            authority, tail = re.split(r"(?=[/?#]|$)", rest, maxsplit=1)
            login, _, hosts = authority.rpartition("@")
            path, _, query = tail.partition("?")
            if "#" in tail or re.match(r"[^=]*@", tail):
                raise ValueError("percent-encode any / ? or # in a password, or set DISCOVERY_PASSWORD")
            addresses = tuple(_host_and_port(host.strip()) for host in hosts.split(",") if host.strip())
        except ValueError as error:
            raise ConfigurationError(f"url {mask(text)!r} is not valid: {error}") from None
        # A plus is itself here: tokens often hold one.
        options = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
        if login:
            username, _, password = login.partition(":")
            options |= {"username": unquote(username), "password": unquote(password)}
        shared = {name: options.pop(name, None) or getattr(settings, name) for name in _SHARED_WITH_SETTINGS}
        if not re.fullmatch(r"-?[0-9]{1,9}", order := options.pop("order", "0")):
            raise ConfigurationError(f"url {mask(text)!r} is not valid: order must be an integer")
        scheme = scheme.lower()
        return cls(
            scheme=scheme.removesuffix("+tls"),
            # Whoever names a certificate does not mean to send their token in the clear.
            tls=scheme.endswith("+tls") or bool(shared["ca_file"] or shared["cert_file"]),
            hosts=addresses,
            path=unquote(path).rstrip("/"),
            order=int(order),
            options=options,
            **shared,
        )

    def addresses(self, default_port: int) -> list[tuple[str, int]]:
        """The hosts with their ports; this machine if the URL names none."""
        return [(host, port or default_port) for host, port in self.hosts or [("127.0.0.1", None)]]

    def parse_options(self, declared: type[Options]) -> Options:
        """The query as a backend's own options."""
        for name in self.options.keys() - declared.__struct_fields__:
            known = ", ".join(sorted((*declared.__struct_fields__, *_SHARED_WITH_SETTINGS, "order")))
            raise ConfigurationError(f"url {self} has the unknown option {name!r}; it takes {known}")
        try:
            return msgspec.convert(self.options, declared, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigurationError(f"url {self} has a bad option: {error}") from None

    def ssl_context(self) -> "ssl.SSLContext":
        import ssl

        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file)
        except OSError as error:
            files = ", ".join(filter(None, (self.ca_file, self.cert_file, self.key_file)))
            raise ConfigurationError(
                f"cannot load ca_file, cert_file or key_file ({files}): {error}"
            ) from None
        return context

    def __str__(self) -> str:
        hosts = ",".join(
            join_address(host, port) if port else f"[{host}]" if ":" in host else host
            for host, port in self.hosts
        )
        return f"{self.scheme}{'+tls' if self.tls else ''}://{hosts}{self.path}"

    def __repr__(self) -> str:
        return f"<RegistryUrl {self}>"


def split_urls(text: str) -> list[str]:
    """Split a list of URLs, each of which may list hosts with commas of its own."""
    return re.split(r"[,\s]+(?=[A-Za-z][\w+.-]*://)", text.strip())


def mask(url: str) -> str:
    """The URL without its secrets, even if it is malformed."""
    url = re.sub(r"(?i)([?&]\w*(tok|pass|secret)\w*)=[^&]*", r"\1=***", url)
    return re.sub(r"(?s)^([\w+.-]+://)?.*@", r"\1***@", url)


def _host_and_port(text: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port != 0:
            return parts.hostname, parts.port
    except ValueError:
        pass  # its message may quote part of a password
    raise ValueError("each host must be a name, an IPv4 address or [an IPv6 one], with a port up to 65535")
