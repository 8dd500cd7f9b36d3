"""What a registration can say that only Consul understands."""

import msgspec
from msgspec.structs import force_setattr

from discovery.errors import ValidationError
from discovery.model import Registration


class HttpCheck(msgspec.Struct, frozen=True):
    """A check that the agent makes itself. `url` is a path on the instance, or a whole URL."""

    url: str
    interval: float = 10.0
    timeout: float = 5.0
    tls_skip_verify: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.url, str) and self.url.startswith(("/", "http://", "https://"))):
            raise ValidationError("an HTTP check's url must start with /, http:// or https://")
        if not all(
            isinstance(time, int | float) and 0 < time <= 86400 for time in (self.interval, self.timeout)
        ):
            raise ValidationError("an HTTP check's interval and timeout must be from 0 to 86400 seconds")


class ConsulRegistration(Registration, frozen=True, kw_only=True, gc=False):
    """Its tags and checks come on top of those in the registry's URL. Other registries ignore them."""

    tags: tuple[str, ...] = ()
    checks: tuple[HttpCheck, ...] = ()
    enable_tag_override: bool = False
    """Let other tools change the tags in the catalog."""

    def __post_init__(self) -> None:
        Registration.__post_init__(self)
        for field, kind in (("tags", str), ("checks", HttpCheck)):
            items = getattr(self, field)
            if not (isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items)):
                raise ValidationError(f"{field} must be a list of {kind.__name__}; got {items!r:.80}")
            force_setattr(self, field, tuple(items))

    __hash__ = Registration.__hash__
