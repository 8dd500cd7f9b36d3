"""The REST door: it gathers the routes, and answers the few that are about the server itself."""

from typing import TYPE_CHECKING

from aiohttp import web
from prometheus_client import generate_latest

from discovery.server.doors import admin, clients, fleet
from discovery.server.doors.guard import CALLER, anytime, json_response, public
from discovery.server.doors.routes import describe
from discovery.server.metrics import Metrics

if TYPE_CHECKING:
    from discovery.server.app import Server

ROUTES = [*clients.routes, *admin.routes, *fleet.routes]


def add_routes(server: "Server") -> None:
    registry = server.registry

    @public
    async def health(request: web.Request) -> web.Response:
        status = registry.refusal or ("stale" if registry.stale else "ok")
        return json_response({"status": status}, 503 if registry.refusal else 200)

    @anytime
    async def metrics(request: web.Request) -> web.Response:
        request[CALLER].require_unlimited("read")
        return web.Response(
            body=generate_latest(server.metrics),
            headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
        )

    async def openapi(request: web.Request) -> web.Response:
        return json_response(describe(server.routes))

    for route in ROUTES:
        route.add_to(server)
    server.metrics.register(Metrics(server))
    server.app.add_routes(
        [web.get("/healthz", health), web.get("/metrics", metrics), web.get("/v1/openapi.json", openapi)]
    )
