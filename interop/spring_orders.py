"""The Python side of the Spring Cloud runs."""

from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse

from discovery.integrations.fastapi import enable_discovery
from discovery.integrations.requests import LoadBalancedSession

app = FastAPI(default_response_class=PlainTextResponse)
enable_discovery(app, name="orders")
session = LoadBalancedSession()


@app.get("/hello")
async def hello(request: Request):
    return f"hello from Python on {request.scope['server'][1]}"


@app.get("/call/{service}")
def call(service: str):
    return session.get(f"http://{service}/hello").text
