"""The part that opens Nacos' two ports."""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from discovery.errors import DiscoveryError
from discovery.model import join_address
from discovery.nacos.payload import GRPC_PORT_OFFSET
from discovery.server.part import Part

from . import console
from .configs import Configs
from .http import HttpDoor
from .naming import Naming
from .rpc import RpcDoor

if TYPE_CHECKING:
    from discovery.server.app import Server

_SLOW_START_SECONDS = 2


class NacosDoor(Part, Collector):
    def __init__(self, server: "Server") -> None:
        super().__init__(server)
        self.port = server.options.nacos_port or 0
        self.configs, self.naming = Configs(server), Naming(server)
        self.rpc = RpcDoor(server, self.naming, self.configs)
        HttpDoor(server, self.port, self.naming, self.configs)
        console.add_routes(server, self.configs)
        self._http: asyncio.Server | None = None
        self._opening = asyncio.Lock()
        server.spawn(self._open_during_a_slow_start())
        server.metrics.register(self)
        server.namespaces.append(self.configs.namespaces)
        server.summary["nacos"] = lambda: {"port": self.port, "connections": len(self.rpc.connections)}

    async def start(self) -> None:
        self.naming.start()
        await self._open()

    async def hand_over(self) -> None:
        if self._http:
            self._http.close()

    async def stop(self) -> None:
        await self.hand_over()
        await self.rpc.stop()

    async def _open_during_a_slow_start(self) -> None:
        """To say "starting", as the server's own port does."""
        await asyncio.sleep(_SLOW_START_SECONDS)
        await self._open()

    async def _open(self) -> None:
        server, port = self.server, self.port
        async with self._opening:
            try:
                # Through the server's links, for the same limits on connections.
                self._http = self._http or await asyncio.get_running_loop().create_server(
                    server.links, server.options.host, port, ssl=server.tls
                )
                await self.rpc.listen(port := port + GRPC_PORT_OFFSET)
            except OSError as error:
                address = join_address(server.options.host, port)
                raise DiscoveryError(f"cannot listen on {address} for Nacos clients: {error}") from None

    def collect(self) -> Iterator[Metric]:
        rpc = self.rpc
        yield GaugeMetricFamily("discovery_nacos_connections", "Nacos clients on gRPC", len(rpc.connections))
        yield CounterMetricFamily("discovery_nacos_requests", "Nacos requests over gRPC", rpc.requests)
        yield GaugeMetricFamily("discovery_nacos_configs", "Configuration entries", len(self.configs.rows))
