"""Every balanced client behind one blocking interface, so that one suite runs against them all."""

import asyncio
import importlib
import json
import os
import ssl
from typing import Any, NamedTuple

import aiohttp
import requests

from discovery.integrations.aiohttp import LoadBalancingMiddleware
from discovery.integrations.requests import LoadBalancedAdapter, LoadBalancedSession

_NO_CA = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the usual bundle is slow


class Reply(NamedTuple):
    status: int
    url: str
    instance: Any
    headers: Any
    body: Any
    """Bytes; or, for a streamed call, a function that reads five more."""

    @property
    def echo(self):
        return json.loads(self.body)


class Requests:
    connection_error, timeout_error = requests.ConnectionError, requests.Timeout
    error = requests.RequestException
    reads_whole_body = True

    def __init__(self, kind, discovery, ca=None, proxy=None):
        if kind == "requests":
            self.session = LoadBalancedSession(discovery)
        else:
            self.session = requests.Session()
            self.session.mount("http://", adapter := LoadBalancedAdapter(discovery))
            self.session.mount("https://", adapter)
        self.options = {"verify": ca or True, "proxies": {"http": proxy} if proxy else {}}

    def call(self, method, url, *, body=None, headers=None, timeout=20, follow=True, stream=False):
        response = self.session.request(
            method,
            url,
            data=iter(body) if isinstance(body, list) else body,
            headers=headers,
            timeout=timeout,
            allow_redirects=follow,
            stream=stream,
            verify=self.options["verify"],
            proxies=dict(self.options["proxies"]),
        )
        body = (lambda: response.raw.read(5)) if stream else response.content
        return Reply(response.status_code, response.url, _instance(response), response.headers, body)

    def close(self):
        self.session.close()


class Httpx:
    def __init__(self, kind, discovery, ca=None, proxy=None):
        name, *traits = kind.split("-")
        library = importlib.import_module(name)
        ours = importlib.import_module(f"discovery.integrations.{name}")
        self.connection_error, self.timeout_error = library.ConnectError, library.TimeoutException
        self.error = library.TransportError
        self.runner = asyncio.Runner() if "async" in traits else None
        self.reads_whole_body = "transport" not in traits
        prefix = "Async" if self.runner else ""
        options = {"verify": ssl.create_default_context(cafile=ca) if ca else _NO_CA, "proxy": proxy}
        if "transport" in traits:
            inner = getattr(library, f"{prefix}HTTPTransport")(**options)
            transport = getattr(ours, f"{prefix}LoadBalancedTransport")(discovery, inner)
            self.client = getattr(library, f"{prefix}Client")(transport=transport)
        else:
            self.client = getattr(ours, f"{prefix}LoadBalancedClient")(discovery, **options)

    def call(self, method, url, *, body=None, headers=None, timeout=20, follow=True, stream=False):
        if isinstance(body, list):
            body = _produce(body) if self.runner else iter(body)
        request = self.client.build_request(method, url, content=body, headers=headers, timeout=timeout)
        response = self.client.send(request, follow_redirects=follow, stream=stream)
        if self.runner:
            response = self.runner.run(response)
            chunks = response.aiter_raw(5)
            body = (lambda: self.runner.run(_next(chunks))) if stream else response.content
        else:
            body = response.iter_raw(5).__next__ if stream else response.content
        return Reply(response.status_code, str(response.url), _instance(response), response.headers, body)

    def close(self):
        if self.runner:
            self.runner.run(self.client.aclose())
            self.runner.close()
        else:
            self.client.close()


class Aiohttp:
    connection_error, timeout_error = aiohttp.ClientConnectionError, TimeoutError
    error = aiohttp.ClientError
    reads_whole_body = False

    def __init__(self, kind, discovery, ca=None, proxy=None):
        async def start():
            connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=ca) if ca else True)
            middlewares = [LoadBalancingMiddleware(discovery)]
            return aiohttp.ClientSession(
                connector=connector,
                middlewares=middlewares,
                trust_env="HTTP_PROXY" in os.environ,
                proxy=proxy,
            )

        self.runner = asyncio.Runner()
        self.session = self.runner.run(start())

    def call(self, method, url, *, body=None, headers=None, timeout=20, follow=True, stream=False):
        async def call():
            response = await self.session.request(
                method,
                url,
                data=_produce(body) if isinstance(body, list) else body,
                headers=headers,
                timeout=aiohttp.ClientTimeout(total=timeout),
                allow_redirects=follow,
            )
            read = (
                (lambda: self.runner.run(response.content.readexactly(5)))
                if stream
                else await response.read()
            )
            return Reply(response.status, str(response.url), _instance(response), response.headers, read)

        return self.runner.run(call())

    def close(self):
        self.runner.run(self.session.close())
        self.runner.close()


KINDS = {
    "requests": Requests,
    "requests-adapter": Requests,
    "httpx": Httpx,
    "httpx-async-transport": Httpx,
    "httpx2-transport": Httpx,
    "httpx2-async": Httpx,
    "aiohttp": Aiohttp,
}


def _instance(response):
    return getattr(response, "instance", None)


async def _produce(chunks):
    for chunk in chunks:
        yield chunk


async def _next(chunks):
    return await anext(chunks)
