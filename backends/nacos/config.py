"""Nacos' configuration entries: read, publish, remove and listen."""

import functools
import inspect
import logging
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from discovery import config
from discovery.backend import Cancel, Sink
from discovery.cache.follower import Follower
from discovery.errors import AuthError, ConfigurationError, DiscoveryError, ValidationError
from discovery.interfaces import Closeable, Subscription
from discovery.model import DEFAULT_NAMESPACE, Policy
from discovery.nacos import messages as m
from discovery.nacos.payload import Envelope
from discovery.offloading import off_loop
from discovery.scheduler import Scheduler
from discovery.url import RegistryUrl

from .backend import NacosBackend
from .link import Link
from .session import Session

logger = logging.getLogger("discovery")


class ConfigEntry(msgspec.Struct, frozen=True, kw_only=True):
    data_id: str
    group: str
    content: str
    md5: str
    """Names this version, for `publish(if_md5=...)`."""
    type: str = "text"


ConfigListener = Callable[[ConfigEntry | None], object]


class NacosConfig(Closeable):
    """Takes the URL and settings that `Discovery` takes. It connects on first use."""

    def __init__(self, url: str | None = None, **arguments: Any) -> None:
        settings = config.load({**arguments, "url": url}).settings
        urls = [RegistryUrl.parse(each, settings) for each in settings.url]
        if not (found := next((each for each in urls if each.scheme == "nacos"), None)):
            raise ConfigurationError(f"configuration entries need a nacos:// url; got {urls[0]}")
        self._backend = NacosBackend(found, settings)
        self._tenant = "" if found.namespace == DEFAULT_NAMESPACE else found.namespace  # as Nacos 2 has it
        self._listeners: set[_Listening] = set()
        self._start()
        _open.add(self)

    def _start(self) -> None:
        backend = self._backend
        self._scheduler = Scheduler("nacos-config", max_threads=64)
        self._session = Session(
            backend.url, backend.settings, backend.options.grpc_offset, {"module": "config"}, _Watches
        )

    def get(self, data_id: str, group: str | None = None) -> ConfigEntry | None:
        """The entry, or None if there is none. Asks the server each time."""
        link = self._session.connect(deadline := self._session.deadline()).link
        return self._query(link, self._key(data_id, group), deadline)

    def publish(
        self,
        data_id: str,
        content: str,
        group: str | None = None,
        *,
        type: str = "text",
        if_md5: str | None = None,
    ) -> bool:
        """With `if_md5`, publish only over that version ("" for none), and return whether that held."""
        if not (isinstance(content, str) and content.strip()) or re.search("[\ud800-\udfff]", content):
            raise ValidationError("content must be Unicode text that is not blank")
        key = self._key(data_id, group)
        link = self._session.connect(deadline := self._session.deadline()).link

        def is_outdated() -> bool:
            return if_md5 is not None and if_md5 != _md5(self._query(link, key, deadline))

        # The server's own check is the atomic one, but it lets anything create an entry that is absent.
        if is_outdated():
            return False
        request = m.ConfigPublishRequest(
            content=content, cas_md5="0" if if_md5 == "" else if_md5, addition_map={"type": type}, **key
        )
        reply = self._session.ask(link, request, deadline)
        lost = reply.code == m.Code.FAILED and if_md5 is not None
        if lost and ("md5" in reply.message.lower() or is_outdated()):
            return False
        reply.read(m.ConfigPublishResponse)
        return True

    def remove(self, data_id: str, group: str | None = None) -> None:
        request = m.ConfigRemoveRequest(**self._key(data_id, group))
        link = self._session.connect(deadline := self._session.deadline()).link
        self._session.ask(link, request, deadline).read(m.ConfigRemoveResponse)

    def listen(self, data_id: str, listener: ConfigListener, group: str | None = None) -> Subscription:
        """Call `listener` with the entry, or None, and then with each new version. It outlasts outages."""
        if not callable(listener) or inspect.iscoroutinefunction(listener):
            raise ValidationError(f"listener must be a function that is not async; got {listener!r:.80}")
        self._session.check_open()
        listening = _Listening(self, self._key(data_id, group), listener)
        self._listeners.add(listening)
        feed = listening.follow()
        feed.answered.wait(self._backend.settings.timeout)
        if isinstance(feed.error, AuthError | ValidationError):
            listening.close()
            raise type(feed.error)(*feed.error.args)
        return listening

    async def aget(self, data_id: str, group: str | None = None) -> ConfigEntry | None:
        return await off_loop(self.get, data_id, group)

    async def apublish(self, data_id: str, content: str, group: str | None = None, **options: Any) -> bool:
        return await off_loop(self.publish, data_id, content, group, **options)

    async def aremove(self, data_id: str, group: str | None = None) -> None:
        await off_loop(self.remove, data_id, group)

    async def alisten(self, data_id: str, listener: ConfigListener, group: str | None = None) -> Subscription:
        """The listener runs on a thread, as with `listen`."""
        return await off_loop(self.listen, data_id, listener, group)

    def close(self) -> None:
        _open.discard(self)
        for listening in list(self._listeners):
            listening.close()
        self._scheduler.stop()
        self._session.close()
        self._scheduler.close()

    def _key(self, data_id: str, group: str | None) -> dict[str, Any]:
        group = group or self._backend.options.group
        m.check_config_key(data_id, group)
        return {"data_id": data_id, "group": group, "tenant": self._tenant}

    def _query(self, link: Link, key: dict[str, Any], deadline: float) -> ConfigEntry | None:
        reply = self._session.ask(link, m.ConfigQueryRequest(**key), deadline)
        if reply.name == "ConfigQueryResponse" and reply.code == m.Code.NO_SUCH_CONFIG:
            return None
        if reply.name == "ConfigQueryResponse" and reply.code == m.Code.CONFIG_BEING_WRITTEN:
            reply = reply._replace(code=m.Code.THROTTLED)  # worth asking again, unlike a bad parameter
        response = reply.read(m.ConfigQueryResponse)
        content = response.content or ""
        return ConfigEntry(
            data_id=key["data_id"],
            group=key["group"],
            content=content,
            md5=response.md5 or m.content_md5(content),
            type=response.content_type or "text",
        )

    def _after_fork(self) -> None:
        self._session.abandon()
        self._start()
        for listening in self._listeners:
            listening.follow()


class _Watches:
    """Who is told of which entry, on one link. The server goes on announcing an entry that nobody wants
    any more: a request to stop could overtake a later request to start."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.sinks: dict[Sink[ConfigEntry], tuple[str, str, Callable[[], object]]] = {}
        link.on_push, link.on_retired = self._on_push, self._on_retired

    def _on_push(self, envelope: Envelope) -> m.Response | None:
        if envelope.type != "ConfigChangeNotifyRequest":
            return None
        notice = msgspec.json.decode(envelope.body, type=m.ConfigChangeNotifyRequest)
        for data_id, group, refresh in list(self.sinks.values()):
            if (data_id, group) == (notice.data_id, notice.group):
                refresh()
        return m.ConfigChangeNotifyResponse()

    def _on_retired(self, error: DiscoveryError) -> None:
        for sink in list(self.sinks):
            sink.fail(error)


class _Feed(Follower[ConfigEntry]):
    """Follows a list of one entry or none."""

    def __init__(self, client: NacosConfig, key: dict[str, Any], deliver: ConfigListener) -> None:
        super().__init__(client._backend, client._scheduler, threading.RLock())
        self._client, self._session, self._key, self._deliver = client, client._session, key, deliver
        self._reading = threading.Lock()

    def _watch(self, sink: Sink[ConfigEntry]) -> Cancel:
        watches = self._session.connect(self._session.deadline())
        refresh = functools.partial(self._refresh, watches.link, sink)
        watches.sinks[sink] = (
            self._key["data_id"],
            self._key["group"],
            lambda: self._scheduler.call_soon(refresh),
        )
        refresh()
        return lambda: watches.sinks.pop(sink, None) and None

    def _refresh(self, link: Link, sink: Sink[ConfigEntry]) -> None:
        """Read the entry, and tell the server which version we have. It says if that is old already."""
        try:
            with self._session.holding(self._reading, deadline := self._session.deadline()):
                outdated = None
                while _md5(entry := self._client._query(link, self._key, deadline)) != outdated:
                    context = m.ConfigListenContext(md5=_md5(entry), **self._key)
                    request = m.ConfigBatchListenRequest(config_listen_contexts=[context])
                    reply = self._session.ask(link, request, deadline)
                    if not reply.read(m.ConfigChangeBatchListenResponse).changed_configs:
                        break
                    outdated = context.md5
                sink.replace([entry] if entry else [])
            if link.retired:
                sink.fail(link.retired)
        except DiscoveryError as error:
            sink.fail(error)

    def _on_list(self, items: Iterable[ConfigEntry], policy: Policy | None, stale: bool) -> None:
        self._deliver(next(iter(items), None))

    def _on_failure(self, error: DiscoveryError) -> None:
        if not self.error:
            logger.warning(
                "cannot follow the entry %r, and will keep trying: %s", self._key["data_id"], error
            )

    def _poll(self) -> Iterable[ConfigEntry]:
        raise NotImplementedError("an entry is always watched")

    def _on_change(self, *args: Any) -> None:
        raise NotImplementedError("an entry is always replaced whole")


class _Listening(Subscription):
    """Hands a listener each new version, in order. One that is slow skips to the newest."""

    def __init__(self, client: NacosConfig, key: dict[str, Any], listener: ConfigListener) -> None:
        self._client, self._key, self._listener = client, key, listener
        self._delivered: str | None = None

    def follow(self) -> _Feed:
        self._lock = threading.Lock()
        self._newest: list[ConfigEntry | None] = []
        self._delivering = False
        self._feed = _Feed(self._client, self._key, self._offer)
        self._feed.start()
        return self._feed

    def _offer(self, entry: ConfigEntry | None) -> None:
        with self._lock:
            self._newest = [entry]
            if self._delivering:
                return
            self._delivering = True
        self._client._scheduler.call_soon(self._deliver)

    def _deliver(self) -> None:
        while True:
            with self._lock:
                if not self._newest or self not in self._client._listeners:
                    self._delivering = False
                    return
                entry = self._newest.pop()
            if _md5(entry) != self._delivered:
                self._delivered = _md5(entry)
                try:
                    self._listener(entry)
                except Exception:
                    logger.exception("a listener of the entry %r failed", self._key["data_id"])

    def close(self) -> None:
        self._client._listeners.discard(self)
        self._feed.stop()


def _md5(entry: ConfigEntry | None) -> str:
    return entry.md5 if entry else ""


_open: weakref.WeakSet[NacosConfig] = weakref.WeakSet()


def _after_fork() -> None:
    for client in list(_open):
        client._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
