"""Which apps a server's calls lead to, through whatever middleware lies between."""

import gc
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from logging import Logger
from types import FrameType, FunctionType, ModuleType

_MAX_OBJECTS = 50_000
_MAX_DEPTH = 60


def reached(roots: Iterable[object], targets: Collection[object]) -> set[object]:
    """One walk for all targets, since it holds up the server's thread."""
    kinds = {type(each) for each in targets}
    pending = deque((root, 0) for root in roots)
    seen: set[int] = set()
    found: set[object] = set()
    while pending and len(seen) < _MAX_OBJECTS and len(found) < len(targets):
        each, depth = pending.popleft()
        # An app's hook, or an event loop, would lead to whatever else the process runs.
        if type(each) in kinds:
            if each in targets:
                found.add(each)
        elif hasattr(type(each), "run_forever"):
            continue
        elif id(each) not in seen and depth < _MAX_DEPTH and gc.is_tracked(each):
            seen.add(id(each))
            pending.extend((other, depth + 1) for other in _leads_to(each))
    return found


def _leads_to(each: object) -> Iterator[object]:
    # `type`, since `isinstance` would make a lazy proxy fetch its object.
    if type(each) is FunctionType:
        yield from each.__closure__ or ()
        yield from each.__defaults__ or ()
        # Only the globals that it names: a module leads to everything.
        names = each.__code__.co_names
        for value in _named(each.__globals__, names):
            yield value
            if type(value) is ModuleType:
                yield from _named(vars(value), names)
    elif not issubclass(type(each), type | ModuleType | FrameType | Logger):
        yield from gc.get_referents(each)
        if callable(each):
            yield type(each).__call__


def _named(module: dict[str, object], names: Iterable[str]) -> Iterable[object]:
    """No app lives in the standard library, whose import hooks and tables lead to the whole process."""
    is_standard = str(module.get("__name__")).partition(".")[0] in sys.stdlib_module_names
    return () if is_standard else map(module.get, names)
