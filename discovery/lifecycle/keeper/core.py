"""Holds one entry for the workers that share an address. The keeper process and `discovery run` run this."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from discovery.backend import Backend
from discovery.errors import DiscoveryError
from discovery.facade import Discovery
from discovery.lifecycle.entry import Entry, Records
from discovery.lifecycle.keeper import wire
from discovery.lifecycle.keeper.masters import NEWCOMER_SECONDS, Watched
from discovery.model import Status

logger = logging.getLogger("discovery")

VERDICT_SECONDS = 1.0
"""When a whole process group is signalled, a worker may report before its master and siblings have acted."""
NO_WORKER_SECONDS = 30.0
"""A server that has had no worker for this long is not merely between two."""
DISMISS_SECONDS = 1.0


@dataclass(eq=False)
class _Worker:
    pid: int
    channel: wire.Channel
    healthy: bool
    was_ready: bool
    leaving: bool = False
    told: object = None


@dataclass(eq=False)
class _Server:
    """There are two on one address while a new master takes over from an old one."""

    master: wire.Master
    process: Watched
    workers: list[_Worker] = field(default_factory=list)
    stopping: bool = False
    staffed_at: float = field(default_factory=time.monotonic)


class Keeper:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._path = listener.getsockname()
        self._aliases: set[str] = set()
        self._changed = threading.Condition()
        self._servers: dict[int, _Server] = {}
        self._discovery: Discovery | None = None
        self._entry: Entry | None = None
        self._offered: Records = ()
        self._records: Records = ()
        self._healthy = False
        self._holding = False
        self._status = Status.UP
        self._quiet_at = 0.0
        self._closing = False
        self._closed = False
        self._unhooked = False
        self.group_signalled = False
        """The master has had a stop signal too, however long a busy machine makes it take to act."""
        self.expects_hook = False
        self.hooked = False
        """A worker has joined, and speaks for the server from then on."""
        _in_background(self._accept)
        _in_background(self._tick)

    @property
    def refusal(self) -> DiscoveryError | None:
        """Why the entry has never been acknowledged."""
        return self._entry.error if self._entry and not self._entry.registration else None

    def hold(self, backend: Backend, records: Records, healthy: bool) -> None:
        """For a program that has no hook. With no records it is taken off the list."""
        with self._changed:
            if not (self.hooked or self._closing):
                self._use(backend)
                self._records, self._healthy, self._unhooked = records, healthy, bool(records)
                self._update()

    def wait_for_the_end(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.hooked, NO_WORKER_SECONDS)
            self._changed.wait_for(lambda: not self._servers)
            self._closing = self._closed = True

    def release(self) -> float:
        """Deregister for good, and return for how many seconds calls may still arrive."""
        with self._changed:
            for worker in self._workers():
                worker.channel.send(wire.Dismiss())
            self._changed.wait_for(lambda: all(each.leaving for each in self._workers()), DISMISS_SECONDS)
            self._closing = True
            self._update()
            return self._drain()

    def close(self) -> None:
        with self._changed:
            self._closing = self._closed = True
            self._changed.notify_all()
        self._disconnect()
        # Last, so that no successor registers while this one is still deregistering.
        for path in (*self._aliases, self._path):
            with contextlib.suppress(OSError):
                os.unlink(path)
        self._listener.close()

    def _workers(self) -> list[_Worker]:
        return [worker for server in self._servers.values() for worker in server.workers]

    def _drain(self) -> float:
        return max(0.0, self._quiet_at - time.monotonic())

    def _use(self, backend: Backend) -> None:
        """A reload can bring new settings; only another registry or login needs a new link."""
        old = self._discovery
        if old and (old.backend.url, old.settings.url) == (backend.url, backend.settings.url):
            old.settings = backend.settings
            return
        self._disconnect()
        self._discovery = Discovery(backend)
        self._entry = Entry(self._discovery, lambda: _in_background(self._on_written))

    def _disconnect(self) -> None:
        if self._discovery and self._entry:
            self._discovery.close()
            self._entry.close()

    def _update(self) -> None:
        """Bring the entry, and what the workers know of it, in line with their reports."""
        serving = [server for server in self._servers.values() if not server.stopping]
        if workers := [worker for server in serving for worker in server.workers if not worker.leaving]:
            # Any worker may get the next call. One that is still warming up does not outvote the rest.
            self._healthy = any(each.healthy for each in workers) and all(
                each.healthy for each in workers if each.was_ready
            )
        if self._entry:
            if (serving or self._unhooked) and not self._closing:
                self._holding = True
                self._entry.hold(self._records, self._healthy)
            elif self._holding:
                self._holding, self._healthy, self._status = False, False, Status.UP
                drain = self._entry.release()
                self._quiet_at = time.monotonic() + drain
            standing = wire.Standing(self._entry.registration, self._entry.error, self._status)
            summary = standing.registration, str(standing.error), standing.status
            for worker in self._workers():
                if worker.told != summary:
                    worker.told = summary
                    worker.channel.send(standing)
        self._changed.notify_all()

    def _on_written(self) -> None:
        with self._changed:
            self._update()

    def _tick(self) -> None:
        while not self._closing:
            time.sleep(1)
            with self._changed:
                for pid, server in list(self._servers.items()):
                    if server.workers:
                        server.staffed_at = time.monotonic()
                    elif time.monotonic() > server.staffed_at + NO_WORKER_SECONDS:
                        del self._servers[pid]
                    self._reconsider(server)
                self._update()

    def _reconsider(self, server: _Server) -> None:
        """Workers that were all stopped by hand looked like the end, until their master started others."""
        if server.stopping and server.workers and not any(each.leaving for each in server.workers):
            master = server.master
            server.stopping = server.process.listens_on(master.addresses) is False and bool(master.addresses)

    def _accept(self) -> None:
        self._listener.setblocking(True)
        with contextlib.suppress(OSError):
            while True:
                _in_background(self._converse, wire.Channel(self._listener.accept()[0]))

    def _converse(self, channel: wire.Channel) -> None:
        with contextlib.closing(channel):
            join = channel.receive()
            self.expects_hook |= isinstance(join, wire.Expect)
            if not (isinstance(join, wire.Join) and (joined := self._join(join, channel))):
                return
            server, worker = joined
            try:
                while (message := channel.receive()) is not None:
                    self._hear(server, worker, message)
            finally:
                with self._changed:
                    server.workers.remove(worker)
                    self._update()

    def _join(self, join: wire.Join, channel: wire.Channel) -> tuple[_Server, _Worker] | None:
        with self._changed:
            own = join.records[0]
            same_place = bool(self._records) and self._records[0].address == own.address
            if self._closed:
                return None
            if self._servers and not same_place:
                channel.send(wire.Refuse())
                return None
            if not self.hooked:
                self._status = join.status
            self._use(join.backend(join.url, join.settings))
            # A recycled worker must not undo what the app has registered since, nor bring a second id.
            if join.records != self._offered:
                ids = {record.service_id: record.instance_id for record in self._records}
                kept = ids if self._servers else {}
                self._offered = join.records
                self._records = tuple(
                    record.replace(instance_id=kept.get(record.service_id, record.instance_id))
                    for record in join.records
                )
                if self._status is not Status.UP:
                    self._records = (self._records[0].replace(status=self._status), *self._records[1:])
            self.hooked, self._unhooked = True, False
            if not (server := self._servers.get(join.master.pid)):
                server = self._servers[join.master.pid] = _Server(join.master, Watched(join.master.pid))
                _in_background(self._outlive, server)
                if join.settings.fail_fast:
                    self._add_alias(wire.alias_for(join.master.pid))
            worker = _Worker(join.pid, channel, join.healthy, join.healthy)
            server.workers.append(worker)
            self._update()
            return server, worker

    def _add_alias(self, path: str) -> None:
        self._aliases.add(path)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        os.symlink(self._path, path)

    def _outlive(self, server: _Server) -> None:
        server.process.wait()
        with self._changed:
            if self._servers.get(server.master.pid) is server:
                del self._servers[server.master.pid]
            self._update()

    def _hear(self, server: _Server, worker: _Worker, message: object) -> None:
        match message:
            case wire.Report(healthy):
                with self._changed:
                    worker.healthy = healthy
                    worker.was_ready |= healthy
                    self._update()
            case wire.Write(number, method, arguments):
                _in_background(
                    lambda: worker.channel.send(wire.Written(number, self._write(method, arguments)))
                )
            case wire.Leave(signalled):
                with self._changed:
                    worker.leaving = True
                    self._changed.notify_all()
                    if worker.pid == server.master.pid or (signalled and self._is_the_end(server)):
                        server.stopping = True
                    self._update()
                    # `discovery run` does its own waiting, before it passes the signal on.
                    worker.channel.send(wire.Left(self._drain() if signalled and not self._closing else 0.0))

    def _is_the_end(self, server: _Server) -> bool:
        """Whether a worker's stop signal is the end of its server, and not a reload or a recycling.

        A master that holds the listening socket shows it by closing that. Of any other it is known when
        every worker has had the signal, and no new one is on its way.
        """
        started, master = time.monotonic(), server.master
        while not (server.stopping or self._closing):
            waited = time.monotonic() - started
            if master.reloads:
                return False
            listens = server.process.listens_on(master.addresses) if master.addresses else None
            if listens is False:
                break
            if listens is None and all(worker.leaving for worker in server.workers):
                pids = [worker.pid for worker in server.workers]
                if waited > NEWCOMER_SECONDS or not server.process.has_newcomer(pids):
                    break
            elif waited > (NEWCOMER_SECONDS if self.group_signalled else VERDICT_SECONDS):
                return False
            self._changed.wait(0.05)
        return True

    def _write(self, method: str, arguments: tuple[Any, ...]) -> DiscoveryError | None:
        """A worker's own `register`, `deregister` or `set_status`."""
        with self._changed:
            if not (self._holding and self._discovery):
                return None  # nothing may revive an entry that has left
            registry = self._discovery.registry
            if method != "register":
                self._status = arguments[1] if method == "set_status" else Status.UP
                self._update()
        try:
            getattr(registry, method)(*arguments)
        except DiscoveryError as error:
            return error
        return None


def _in_background(function: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, name="discovery-keeper", daemon=True).start()
