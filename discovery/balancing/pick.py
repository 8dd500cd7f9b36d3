"""One call by any protocol: a context manager that gives an instance and takes the outcome."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from discovery.balancing.events import Outcome
from discovery.balancing.roster import Hint
from discovery.balancing.service import Service
from discovery.model import ServiceInstance

if TYPE_CHECKING:
    from discovery.balancing.balancer import Balancer


class Pick:
    """Leaving the block is a success and an exception is a failure, unless a method below said otherwise."""

    instance: ServiceInstance

    def __init__(
        self,
        balancer: "Balancer",
        service_id: str,
        key: str | None,
        hint: Hint | None,
        avoid: Iterable[ServiceInstance],
    ) -> None:
        self._balancer, self._service_id = balancer, service_id
        self._key, self._hint, self._avoid = key, hint, avoid

    def succeeded(self) -> None:
        """The instance did its job, even if the block then raises, as it may for "not found"."""
        self._outcome: Outcome | None = Outcome.SUCCESS

    def failed(self, *, sent: bool = True) -> None:
        """`sent=False` says that the instance could not be reached, which ejects it at once."""
        self._outcome = Outcome.FAILURE if sent else Outcome.UNREACHABLE

    def __enter__(self) -> Self:
        return self._begin(self._balancer.service(self._service_id))

    async def __aenter__(self) -> Self:
        return self._begin(await self._balancer.aservice(self._service_id))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            outcome = Outcome.SUCCESS
        elif isinstance(error, ConnectionRefusedError):
            outcome = Outcome.UNREACHABLE
        else:
            outcome = Outcome.BROKEN if isinstance(error, Exception) else Outcome.ABANDONED
        self._service.finish(self._member, self._began, self._outcome or outcome)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _begin(self, service: Service) -> Self:
        members = service.roster.members
        avoid = {member for each in self._avoid if (member := members.get(each.instance_id))}
        self._service, self._outcome = service, None
        self._member = service.select(self._key, self._hint, avoid)
        self._began = service.begin(self._member)
        self.instance = self._member.instance
        return self
