import asyncio
import contextlib
import os

import options
from fastapi import FastAPI, Request

from discovery.integrations.fastapi import DiscoveryDep, enable_discovery


@contextlib.asynccontextmanager
async def lifespan(app):
    await asyncio.sleep(float(os.environ.get("APP_STARTUP_SECONDS", 0)))
    options.install_own_handler()
    options.say("started up")
    yield
    options.say("shut down")


app = FastAPI(lifespan=lifespan)
if "APP_NO_HOOK" not in os.environ:
    enable_discovery(app, **options.hook_arguments())


@app.api_route("/", methods=["GET", "POST"])
async def index(request: Request):
    await request.body()
    return {"pid": os.getpid()}


@app.post("/status/{status}")
async def set_status(status: str, discovery: DiscoveryDep):
    await discovery.registry.aset_status(discovery.registration, status)
    return {"pid": os.getpid()}
