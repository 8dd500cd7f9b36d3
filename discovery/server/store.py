"""What durable storage must provide: versioned keys, atomic batches, compare-and-set and a change feed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from discovery.errors import RegistryUnavailableError


class Item(NamedTuple):
    key: str
    value: bytes | None
    """None if the key was deleted."""
    version: int
    """Positive, and different after each write of the key."""


Feed = Callable[[Sequence[Item]], None]


class ConflictError(RegistryUnavailableError):
    """A key is not at the version that the writer expected."""


class Store(ABC):
    @abstractmethod
    async def open(self, feed: Feed) -> None:
        """Give `feed` every item, return, and go on giving it every change in order, on this loop."""

    @abstractmethod
    async def commit(self, writes: Mapping[str, bytes | None], expect: Mapping[str, int]) -> None:
        """Write all or nothing, if each key in `expect` is at that version (0: absent).

        Returns once the batch is durable and the feed has had it. Raises `ConflictError` once the feed has
        had the change that was in the way, `RegistryUnavailableError` or `StorageError`.
        """

    @abstractmethod
    async def close(self) -> None:
        """Also called if `open` failed or never ran."""
