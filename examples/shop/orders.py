"""Quotes an order, after asking `inventory`. FastAPI, calling by name with httpx."""

import os
from contextlib import asynccontextmanager

import httpx
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from discovery.integrations.fastapi import enable_discovery
from discovery.integrations.httpx import AsyncLoadBalancedTransport

client = httpx.AsyncClient(transport=AsyncLoadBalancedTransport())


@asynccontextmanager
async def lifespan(app):
    async with client:
        yield


app = FastAPI(lifespan=lifespan)
enable_discovery(app, name="orders")


@app.get("/quotes/{item}")
async def quote(item: str):
    response = await client.get(f"http://inventory/stock/{item}")
    stock = response.raise_for_status().json()
    return {"available": stock["in_stock"] > 0, "via": [f"orders (pid {os.getpid()})", *stock["via"]]}


@app.get("/metrics")
def metrics():
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)
