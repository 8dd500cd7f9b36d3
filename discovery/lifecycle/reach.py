"""Whether what a server calls leads to a given app, through whatever middleware lies between."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType

_MAX_OBJECTS = 50_000
_MAX_DEPTH = 60


def reaches(roots: Iterable[object], target: object) -> bool:
    pending = deque((root, 0) for root in roots)
    seen: set[int] = set()
    while pending and len(seen) < _MAX_OBJECTS:
        each, depth = pending.popleft()
        if each is target:
            return True
        # Another app's hook, or an event loop, would lead to whatever else the process runs.
        if type(each) is type(target) or hasattr(type(each), "run_forever"):
            continue
        if id(each) not in seen and depth < _MAX_DEPTH and gc.is_tracked(each):
            seen.add(id(each))
            pending.extend((other, depth + 1) for other in _leads_to(each))
    return False


def _leads_to(each: object) -> Iterator[object]:
    # `type`, since `isinstance` would make a lazy proxy fetch its object.
    if type(each) is FunctionType:
        yield from each.__closure__ or ()
        yield from each.__defaults__ or ()
        # Only the globals that it names: a module leads to everything.
        names = each.__code__.co_names
        for value in map(each.__globals__.get, names):
            yield value
            if type(value) is ModuleType:
                yield from map(vars(value).get, names)
    elif not issubclass(type(each), type | ModuleType | FrameType):
        yield from gc.get_referents(each)
        if callable(each):
            yield type(each).__call__
