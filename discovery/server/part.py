"""The seam for a server's optional parts: the console, the Nacos door, a mirror, the cluster."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from discovery.server.app import Server


class Part:
    """Parts start in order and stop in reverse. `stop` may come without a start, or during one."""

    def __init__(self, server: "Server") -> None:
        """Add routes, tables, metrics and listeners here; replace the store or the leases. No I/O."""
        self.server = server

    async def start(self) -> None:
        """The store is loaded. The server answers "starting" until every part has returned."""

    async def hand_over(self) -> None:
        """The server takes no new clients, and is about to send away those it has."""

    async def stop(self) -> None:
        """The clients are gone and background tasks are cancelled. The store is still open."""
