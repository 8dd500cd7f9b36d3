"""Puts a server together, runs it, and takes it down in order."""

import asyncio
import contextlib
import gc
import importlib
import logging
import signal
import ssl
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from typing import Any

import platformdirs
from aiohttp import web
from prometheus_client import CollectorRegistry

from discovery.errors import ConfigurationError, DiscoveryError
from discovery.model import join_address
from discovery.protocol import MAX_MESSAGE_BYTES, StorageError
from discovery.server import leases
from discovery.server.access import Caller, Grant
from discovery.server.database import Database
from discovery.server.doors.guard import guard, http_logger, is_loopback
from discovery.server.doors.link import Links
from discovery.server.doors.polls import Polls
from discovery.server.doors.rest import add_routes
from discovery.server.doors.routes import Route
from discovery.server.doors.websocket import WebSocketDoor
from discovery.server.events import Dismissed
from discovery.server.governance import Governance
from discovery.server.history import History
from discovery.server.operations import Operations
from discovery.server.options import Options
from discovery.server.part import Part
from discovery.server.persistent import STORE_SECONDS, PersistentInstances
from discovery.server.sqlite import SqliteStore
from discovery.server.state import Registry
from discovery.server.store import Store
from discovery.server.tokens import Tokens

logger = logging.getLogger("discovery.server")

# The option that asks for each part (None: always), its module, its class, and the extra that it needs.
_PARTS = (
    ("etcd", "discovery.server.cluster", "Cluster", "etcd"),
    ("mirror", "discovery.server.mirror", "Mirrors", "all"),
    ("nacos_port", "discovery.server.nacos", "NacosDoor", "nacos"),
    (None, "discovery.server.console", "Console", "all"),
)


class Server:
    """Create it on the loop that will run it."""

    def __init__(self, options: Options, tokens: Mapping[str, Grant] | None = None) -> None:
        self.options = options
        self.port = options.port
        """The real one, by the time parts start."""
        self.tls = _tls_context(options)
        self.metrics = CollectorRegistry()
        self.responses: Counter[int] = Counter()
        self.routes: list[Route] = []
        """Those that the OpenAPI description covers."""
        self.summary: dict[str, Callable[[], object]] = {}
        """What parts add to `GET /v1/summary`."""
        self.namespaces: list[Callable[[Caller], set[str]]] = []
        """Those in which a part has something that the caller may see, for the same summary."""
        self.store: Store | None = None
        """A part may set it. The default is SQLite, in the data folder."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._stop = asyncio.Event()
        self._ready = asyncio.Event()

        # Revisions start from the clock, so that a long poll's index from before a restart matches none.
        self.registry = registry = Registry(review=options.review, revision=time.time_ns() // 1000)
        self.database = database = Database()
        self.history = History(database, registry)
        self.tokens = Tokens(
            database, self.history, registry.bus, tokens or {}, not is_loopback(options.host)
        )
        self.governance = Governance(database, registry, self.history, self.spawn)
        self.persistent = PersistentInstances(database, registry, self.history)
        self.operations = Operations(registry, self.persistent, options.limits)

        self.app = web.Application(middlewares=[guard(self)], client_max_size=MAX_MESSAGE_BYTES)
        self.links = Links(self)
        self.websocket = WebSocketDoor(self)
        self.polls = Polls(registry)
        add_routes(self)
        self.parts = [
            _load_part(*where)(self)
            for option, *where in _PARTS
            if option is None or getattr(options, option)
        ]
        self.every(leases.TICK_SECONDS, lambda: self.operations.leases.tick())
        self.every(STORE_SECONDS, self.persistent.store_verdicts)
        self.every(min(options.expire_after / 4, 600), lambda: self.governance.expire(options.expire_after))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a background task, which is cancelled when the server stops."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                logger.error("a background task failed", exc_info=task.exception())

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    def every(self, seconds: float, work: Callable[[], Awaitable[None]]) -> None:
        """Repeat `work` with this pause, from when the server is ready."""

        async def repeat() -> None:
            await self._ready.wait()
            while True:
                await asyncio.sleep(seconds)
                try:
                    await work()
                except DiscoveryError as error:
                    logger.warning("%s", error)
                except Exception:
                    logger.exception("a periodic task failed")

        self.spawn(repeat())

    def stop(self) -> None:
        self._stop.set()

    async def run(self) -> None:
        """Serve until `stop`."""
        runner = web.AppRunner(
            self.app, logger=http_logger(), access_log=None, handler_cancellation=True, shutdown_timeout=1
        )
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._close)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            assert runner.server
            self.http = runner.server
            listener = await self._bind()
            stack.push_async_callback(self.links.close)
            stack.push_async_callback(self._hand_over, listener)

            start, stop = asyncio.create_task(self._start()), asyncio.create_task(self._stop.wait())
            stack.callback(start.cancel)
            stack.callback(stop.cancel)
            # Whoever finds the port open finds the server ready, unless starting takes long.
            await asyncio.wait([start, stop], timeout=2, return_when=asyncio.FIRST_COMPLETED)
            if start.done():
                start.result()
            with self._listening():
                await listener.start_serving()
            await asyncio.wait([start, stop], return_when=asyncio.FIRST_COMPLETED)
            if start.done():
                start.result()
                address = join_address(self.options.host, self.port)
                print(f"discovery: ready on http{'s' if self.tls else ''}://{address}", flush=True)
            await stop

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            raise DiscoveryError(
                f"cannot listen on {join_address(self.options.host, self.port)}: {error}"
            ) from None

    async def _bind(self) -> asyncio.Server:
        # With port 0, each of localhost's addresses would get a port of its own.
        host = "127.0.0.1" if (self.options.host, self.port) == ("localhost", 0) else self.options.host
        with self._listening():
            listener = await asyncio.get_running_loop().create_server(
                self.links, host, self.port, ssl=self.tls, backlog=8192, start_serving=False
            )
        self.port = listener.sockets[0].getsockname()[1]
        return listener

    async def _start(self) -> None:
        folder = (
            self.options.data_dir or platformdirs.user_data_path("discovery", False) / f"server-{self.port}"
        )
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot use {folder} as the data folder: {error.strerror}") from None
        self.data_dir = folder
        file = folder / "registry.db"
        if not self.store:
            logger.info("keeping data in %s", folder)
            self.store = SqliteStore(file)
        elif file.exists():
            logger.warning(
                "a cluster does not read the governance and tokens in %s: move them with `discovery export` "
                "and `discovery import`",
                file,
            )
        await self.database.open(self.store)
        await self.tokens.bootstrap(folder / "admin-token")
        for part in self.parts:
            await part.start()
        self.registry.starting = False
        self._ready.set()

    async def _hand_over(self, listener: asyncio.Server) -> None:
        self.registry.stopping = True
        self.registry.touch()
        listener.close()
        for part in reversed(self.parts):
            await part.hand_over()
        self.registry.bus.emit(Dismissed())

    async def _close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self.store:
                stack.push_async_callback(self.store.close)
            stack.push_async_callback(self.persistent.close)
            for part in self.parts:
                stack.push_async_callback(part.stop)
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)


def serve(options: Options, tokens: Mapping[str, Grant]) -> None:
    """Run a server as this process's whole job, until SIGINT or SIGTERM."""

    async def main() -> None:
        server, loop = Server(options, tokens), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(server.stop))
        gc.freeze()
        gc.set_threshold(20_000)  # requests make few cycles, and each full pass visits every instance
        await server.run()

    if sys.platform == "win32":
        asyncio.run(main())
    else:
        import resource

        import uvloop

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):  # macOS has a lower ceiling than it reports
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * options.limits.connections + 1024)), hard)
            )
        uvloop.run(main())


def _load_part(module: str, name: str, extra: str) -> Callable[[Server], Part]:
    try:
        part: Callable[[Server], Part] = getattr(importlib.import_module(module), name)
        return part
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"this server needs the module {error.name!r}: install the extra discovery-commons[{extra}]"
        ) from None


def _tls_context(options: Options) -> ssl.SSLContext | None:
    if not options.tls_cert:
        if options.tls_key or options.tls_client_ca:
            raise ConfigurationError("--tls-key and --tls-client-ca need --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key)
        if options.tls_client_ca:
            context.load_verify_locations(options.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise ConfigurationError(f"cannot load --tls-cert, --tls-key or --tls-client-ca: {error}") from None
    return context
