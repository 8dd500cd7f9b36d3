"""When to compact. By default etcd keeps every old value, until its quota stops all writes."""

from collections import deque
from typing import NamedTuple

MAX_BYTES = 128 * 1024 * 1024
"""Of keys and values. etcd's default quota is 2 GiB, which must also hold its own overhead."""
STEPS = 10


class _Mark(NamedTuple):
    time: float
    revision: int
    bytes_seen: int


class History:
    """Keeps `seconds` of history, or less while changes are so many that it would pass `MAX_BYTES`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._marks: deque[_Mark] = deque()

    def due(self, now: float, revision: int, bytes_seen: int) -> int | None:
        """Note where etcd stands. Returns the revision to compact up to, if it is time."""
        if not self._seconds:
            return None
        marks = self._marks
        if marks and revision < marks[-1].revision:  # etcd was emptied or restored
            marks.clear()
        if not marks or (
            revision > marks[-1].revision
            and (
                now - marks[-1].time >= self._seconds / STEPS
                or bytes_seen - marks[-1].bytes_seen >= MAX_BYTES / STEPS
            )
        ):
            marks.append(_Mark(now, revision, bytes_seen))
        oldest = None
        while marks and (
            now - marks[0].time >= self._seconds or bytes_seen - marks[0].bytes_seen > MAX_BYTES
        ):
            oldest = marks.popleft().revision
        return oldest
