"""Chooses an instance for each call."""

import random
from typing import TYPE_CHECKING, Any

from discovery.errors import NoInstancesError
from discovery.model import ServiceInstance

if TYPE_CHECKING:
    from discovery.cache import CachedClient
    from discovery.settings import Settings


class Balancer:
    def __init__(self, client: "CachedClient", settings: "Settings") -> None:
        self._client = client

    def choose(self, service_id: str, **options: Any) -> ServiceInstance:
        instances = [each for each in self._client.get_instances(service_id) if each.weight]
        if not instances:
            raise NoInstancesError(f"no instance of {service_id!r} may be called")
        return random.choices(instances, [each.weight for each in instances])[0]

    async def achoose(self, service_id: str, **options: Any) -> ServiceInstance:
        await self._client.asnapshot(service_id)
        return self.choose(service_id, **options)

    def after_fork(self) -> None:
        """Called in a forked child."""

    def close(self) -> None:
        """Stop any background work."""
