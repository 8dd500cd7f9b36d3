"""An app's `Discovery` becomes the process's default, unless a test has put its own in their place."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from discovery.facade import Discovery, set_default

_of_apps: "weakref.WeakSet[Discovery]" = weakref.WeakSet()
_substitutions: list["_Substitution"] = []


class _Substitution:
    def __init__(self, substitute: Discovery) -> None:
        self.substitute = substitute
        self.default = set_default(substitute)
        self.originals: dict[Discovery, dict[str, Any]] = {}

    def take_over(self, discovery: Discovery) -> None:
        # Modules keep the object that the hook returned, so it is that object which must change.
        self.originals[discovery] = discovery.__dict__
        discovery.__dict__ = self.substitute.__dict__


def adopt(discovery: Discovery) -> None:
    _of_apps.add(discovery)
    if not _substitutions:
        set_default(discovery)
        return
    _substitutions[0].default = discovery
    for substitution in _substitutions:
        substitution.take_over(discovery)


@contextlib.contextmanager
def substitute(discovery: Discovery) -> Iterator[None]:
    """Make the default, and every app's own, act as `discovery`: apps made before the block and in it."""
    substitution = _Substitution(discovery)
    for each in _of_apps:
        substitution.take_over(each)
    _substitutions.append(substitution)
    try:
        yield
    finally:
        _substitutions.remove(substitution)
        for each, original in substitution.originals.items():
            each.__dict__ = original
        set_default(substitution.default)
