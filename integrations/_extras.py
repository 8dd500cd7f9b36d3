"""Names the extra that brings a missing library."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}: install the extra discovery-commons[{extra}]", name=error.name
        ) from None
