"""An ASGI app with no framework. It starts in a fraction of the time that FastAPI needs."""

import os

import options

from discovery.integrations.asgi import DiscoveryMiddleware


async def serve(scope, receive, send):
    if scope["type"] == "lifespan":
        for step in ("startup", "shutdown"):
            await receive()
            await send({"type": f"lifespan.{step}.complete"})
        return
    while (await receive()).get("more_body"):
        pass
    status = 200 if scope["path"] == "/" else 404
    await send({"type": "http.response.start", "status": status, "headers": []})
    await send({"type": "http.response.body", "body": b'{"pid": %d}' % os.getpid()})


app = DiscoveryMiddleware(serve, **options.hook_arguments())
