"""The console at `/`: static files that use the REST API, with the token of whoever signs in."""

from importlib.resources import files
from pathlib import PurePath
from typing import TYPE_CHECKING

from aiohttp import web

from discovery.server.doors.guard import public
from discovery.server.part import Part

if TYPE_CHECKING:
    from discovery.server.app import Server

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Console(Part):
    def __init__(self, server: "Server") -> None:
        super().__init__(server)
        pages = {file.name: file for file in (files(__name__) / "static").iterdir()}

        @public
        async def serve(request: web.Request) -> web.Response:
            if (name := request.match_info.get("name", "index.html")) not in pages:
                raise web.HTTPNotFound
            kind = _TYPES[PurePath(name).suffix]
            return web.Response(
                body=pages[name].read_bytes(), content_type=kind, charset="utf-8", headers=_HEADERS
            )

        server.app.router.add_get("/", serve)
        server.app.router.add_get("/console/{name}", serve)
