"""Lets a hook decorate an app factory."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from discovery.errors import ConfigurationError
from discovery.facade import Discovery

Factory = TypeVar("Factory", bound=Callable[..., Any])


def enable_or_decorate(target: Any, kind: type, enable: Callable[[Any], Discovery]) -> Any:
    """`target` is an app of that `kind`, a factory of one, or None to get a decorator."""

    def enable_checked(app: object) -> Discovery:
        if not isinstance(app, kind):
            raise ConfigurationError(
                f"enable_discovery needs a {kind.__name__} app; got {type(app).__name__}"
            )
        return enable(app)

    def decorate(factory: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(factory)
        def create(*args: Any, **kwargs: Any) -> Any:
            app = factory(*args, **kwargs)
            enable_checked(app)
            return app

        return create

    if target is None:
        return decorate
    return decorate(target) if hasattr(target, "__code__") else enable_checked(target)


def refuse_a_second(existing: object) -> None:
    if isinstance(existing, Discovery):
        raise ConfigurationError("enable_discovery was already called for this app")
