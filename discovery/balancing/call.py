"""One HTTP call and its attempts. Every client drives this, so they all decide alike."""

from collections.abc import Callable

from discovery.balancing.events import Outcome, Picked, Retried
from discovery.balancing.member import Member
from discovery.balancing.roster import Hint
from discovery.balancing.service import Service
from discovery.model import ServiceInstance

Header = Callable[[str], str | None]

MAX_SCOUTED = 32
SMALL_BODY = 16 * 1024
"""What a peer's kernel acknowledges even if its app is not reading."""

_SUCCESS = Outcome.SUCCESS


class Call:
    """Use: `begin`, send to its instance, then `answered` or `failed`; if that returns True, begin again.

    `body_size` is None for a stream, which cannot be sent twice. `timeout` is the caller's own, and bounds
    all attempts together.
    """

    __slots__ = (
        "_began",
        "_deadline",
        "_hint",
        "_idempotent",
        "_key",
        "_small",
        "_tried",
        "candidates",
        "member",
        "repeatable",
        "service",
        "spare",
    )

    def __init__(
        self,
        service: Service,
        method: str,
        header: Header,
        body_size: int | None,
        timeout: float | None,
        pinned: Member | None = None,
    ) -> None:
        settings = service.settings
        self.service = service
        self._key = header(settings.key_header)
        if self._key is None and settings.key_cookie:
            self._key = _pairs(header("Cookie") or "", ";").get(settings.key_cookie)
        hint = header(settings.hint_header)
        self._hint = _parse_hint(hint) if hint else None
        self._idempotent = body_size is not None and (
            method in service.retry_methods or bool(header("Idempotency-Key"))
        )
        self._small = body_size is not None and body_size <= SMALL_BODY
        self._deadline = None if timeout is None else service.clock() + timeout
        self._tried: list[Member] = []
        self.candidates: list[Member] = []
        """Set before a last attempt that should go to whichever of these accepts a connection."""
        if pinned and pinned.listed:
            self.member = pinned
            service.emit(Picked(pinned.instance))
        else:
            self.member = service.select(self._key, self._hint)
        service.calls += 1

    def begin(self) -> ServiceInstance:
        service, attempts = self.service, len(self._tried) + 1
        if attempts > 1:
            service.emit(Picked(self.member.instance))
        self.spare = attempts <= service.settings.retries and attempts < len(service.roster.members)
        """Whether another attempt could follow this one."""
        self.repeatable = self.spare and self._idempotent
        """Whether one could, even after this one was sent."""
        self._began = service.begin(self.member)
        return self.member.instance

    def connect_timeout(self, own: float | None) -> float:
        """For the attempt under way. It leaves time for the next."""
        seconds = self.service.settings.connect_timeout
        if self._deadline is not None:
            left = max(self._deadline - self._began, 0.001)
            seconds = min(seconds, left / 2 if self.spare else left)
        return seconds if own is None or seconds < own else own

    def read_timeout(self, own: float | None) -> float | None:
        if self._tried and own is not None and self._deadline is not None:
            own = min(own, max(self._deadline - self._began, 0.001))
        if (limit := self.service.settings.attempt_timeout) and self.repeatable:
            return limit if own is None else min(own, limit)
        return own

    def silence_limit(self) -> float:
        """How long the instance's host may acknowledge nothing before the attempt is given up; 0 for ever."""
        return self.service.settings.connect_timeout * 1.25 if self.repeatable and self._small else 0.0

    def answered(self, status: int) -> bool:
        if status < 400:
            self.service.finish(self.member, self._began, _SUCCESS)
            return False
        settings = self.service.settings
        outcome = Outcome.FAILURE if status in settings.eject_statuses else _SUCCESS
        self.service.finish(self.member, self._began, outcome)
        return status in settings.retry_statuses and self._retry(Outcome.FAILURE, f"status {status}", 1)

    def failed(self, error: BaseException, outcome: Outcome, *, final: bool = False) -> bool:
        self.service.finish(self.member, self._began, outcome)
        if final or outcome is Outcome.ABANDONED:
            return False
        # Dead instances come in groups, as when a node is lost. The last attempt must not be a guess.
        last = len(self._tried) + 1 == self.service.settings.retries
        return self._retry(outcome, type(error).__name__, MAX_SCOUTED if last and _from_network(error) else 1)

    def _retry(self, outcome: Outcome, reason: str, count: int) -> bool:
        service, failed, sent = self.service, self.member, outcome is not Outcome.UNREACHABLE
        if len(self._tried) >= service.settings.retries or (sent and not self._idempotent):
            return False
        if self._deadline is not None and service.clock() >= self._deadline:
            return False
        self._tried.append(failed)
        others = service.alternatives(self._key, self._hint, self._tried, count)
        if not others or (sent and not service.spend_retry(failed, self._began, outcome)):
            return False
        self.member, self.candidates = others[0], others if len(others) > 1 else []
        service.emit(Retried(failed.instance, reason))
        return True

    def scouting_timeout(self) -> float:
        seconds = self.service.settings.connect_timeout
        return (
            seconds if self._deadline is None else min(seconds, (self._deadline - self.service.clock()) / 2)
        )


def _from_network(error: BaseException | None) -> bool:
    """Whether the operating system reported it. A test's mock did not, and its addresses are made up."""
    for _ in range(16):
        if error is None or isinstance(error, TimeoutError) or (isinstance(error, OSError) and error.errno):
            return error is not None
        error = error.__cause__ or error.__context__
    return False


def _parse_hint(text: str) -> Hint:
    """`version=v2,tier=gold`, or a bare value for the key `hint`, as in Spring Cloud."""
    return _pairs(text, ",") if "=" in text else {"hint": text.strip()}


def _pairs(text: str, separator: str) -> dict[str, str]:
    pairs = (item.partition("=") for item in text.split(separator))
    return {name.strip(): value.strip() for name, equals, value in pairs if equals}
