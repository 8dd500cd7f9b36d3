"""`discovery run`: registers another program, and stands between it and the signals that would stop it."""

import _thread
import contextlib
import logging
import os
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType

import psutil

from discovery.errors import ConfigurationError, DiscoveryError
from discovery.facade import Discovery
from discovery.lifecycle import ports
from discovery.lifecycle.auto import management_record
from discovery.lifecycle.entry import Records, drain_seconds
from discovery.lifecycle.keeper import wire
from discovery.lifecycle.keeper.core import Keeper
from discovery.lifecycle.keeper.masters import Watched
from discovery.lifecycle.probe import Probe
from discovery.lifecycle.run import NO_PORT_SECONDS
from discovery.lifecycle.signals import STOP_SIGNALS

logger = logging.getLogger("discovery")

SETTLE_SECONDS = 0.3
"""A program's ports must stay the same for this long before one is taken for the app's."""
DOUBT_SECONDS = 60.0
"""A second port within this time shows that the first was a guess: it may be a metrics port."""
HOOK_SECONDS = 5.0
STRAGGLER_SECONDS = 5.0

_FORWARDED = [
    signal.Signals[f"SIG{name}"] for name in ("HUP", "QUIT", "USR1", "USR2", "WINCH", "TTIN", "TTOU")
]
# It reads the command's group from a pipe, and kills that if the pipe closes with nothing more said.
_GUARD = 'read group && { read done || kill -s KILL -- "-$group"; } 2>/dev/null; rm -f "$0"'


class Supervisor:
    def __init__(self, discovery: Discovery, *, strict_health: bool) -> None:
        self._discovery = discovery
        self._settings = discovery.settings
        self._strict_health = strict_health
        self._pid = 0
        self._early: list[int] = []
        self._stop_signal: int | None = None
        self._drained = False
        self._hurry = threading.Event()
        self._problem = ""
        self._refused = False

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Returns the command's exit status; 128 and the number, if a signal ended it."""
        path = f"{wire.private_folder()}/run-{secrets.token_hex(8)}"
        self._keeper = Keeper(wire.listen(path))
        try:
            return self._supervise(command, {**os.environ, **environment, wire.RUN_SOCKET: path})
        finally:
            self._keeper.close()

    def _supervise(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        for each in (*STOP_SIGNALS, *_FORWARDED):
            if each in STOP_SIGNALS or signal.getsignal(each) is not signal.SIG_IGN:  # as under nohup
                signal.signal(each, self._on_signal)
        # The command has a session of its own, so that Ctrl-C or a signal to the group waits for the drain.
        # The guard gives back what that takes away: `kill -9` of this process ends the command too.
        with subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, environment[wire.RUN_SOCKET]],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        ) as guard:
            assert guard.stdin
            child = subprocess.Popen(command, env=environment, start_new_session=True, close_fds=False)
            guard.stdin.write(b"%d\n" % child.pid)
            self._pid = child.pid
            for number in self._early:
                self._send(number)
            threading.Thread(target=self._watch, name="discovery-run", daemon=True).start()
            child.returncode = status = self._reap()
            self._drained = True
            self._keeper.release()
            self._end_stragglers()
            with contextlib.suppress(BrokenPipeError):
                guard.stdin.write(b"done\n")
        return 1 if self._refused else status if status >= 0 else 128 - status

    def _reap(self) -> int:
        """As process 1, this inherits every orphan."""
        # Python runs handlers only on this thread, which a signal that lands on another would not wake.
        alarm, bell = os.pipe()
        os.set_blocking(bell, False)
        signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == self._pid:
                return os.waitstatus_to_exitcode(status)
            if not pid:
                os.read(alarm, 4096)

    def _end_stragglers(self) -> None:
        """Workers can outlive their master, and a server the shell that started it."""
        stragglers = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if os.getpgid(pid) == self._pid:
                    stragglers.append(Watched(pid))
        with contextlib.suppress(OSError):
            os.killpg(self._pid, signal.SIGTERM)
            deadline = time.monotonic() + STRAGGLER_SECONDS
            while any(each.alive for each in stragglers):
                if time.monotonic() > deadline:
                    os.killpg(self._pid, signal.SIGKILL)
                    break
                time.sleep(0.02)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._pid:
            self._early.append(number)
        elif self._drained or number not in STOP_SIGNALS:
            self._send(number)
        elif self._stop_signal is None:
            self._stop_signal = number
            _thread.start_new_thread(self._stop, (number,))
        else:
            _thread.start_new_thread(self._hurry.set, ())

    def _stop(self, number: int) -> None:
        try:
            seconds = self._keeper.release()
            if not self._discovery.backend.writable:
                seconds = drain_seconds(self._discovery)
            if seconds:
                logger.info("draining for %.1f s", seconds)
            self._hurry.wait(seconds)
        finally:
            self._drained = True
            self._send(number)

    def _send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, number)

    def _watch(self) -> None:
        """Speak for the program, until a hook inside it does."""
        started = changed_at = time.monotonic()
        listeners: list[ports.Bound] = []
        records: Records = ()
        probe, located_at, hook_due = None, 0.0, 0.0
        while self._discovery.backend.writable and not (self._keeper.hooked or self._stop_signal):
            now = time.monotonic()
            if not records or (now < located_at + DOUBT_SECONDS and not self._settings.advertise_port):
                found = self._candidates()
                if found != listeners and (found or not records):  # a reload may close the port
                    listeners, changed_at = found, now
                if now >= changed_at + SETTLE_SECONDS and changed_at >= located_at:
                    records, address = self._locate(listeners, now - started)
                    if records:
                        located_at = now
                        probe = address and Probe(self._settings, address, strict=self._strict_health)
                    else:
                        self._keeper.hold(self._discovery.backend, (), False)
            if records:
                healthy = probe() if probe else True
                hook_due = hook_due or (time.monotonic() + HOOK_SECONDS if healthy else 0.0)
                if not self._keeper.expects_hook or (hook_due and time.monotonic() > hook_due):
                    self._keeper.hold(self._discovery.backend, records, healthy)
                if self._settings.fail_fast and self._keeper.refusal:
                    logger.error("stopping, since fail_fast is set: %s", self._keeper.refusal)
                    self._refused = True
                    os.kill(os.getpid(), signal.SIGTERM)
                    return
            quick = min(self._settings.health_interval, 0.1 + (now - started) / 20)
            time.sleep(self._settings.health_interval if records and hook_due else quick)

    def _candidates(self) -> list[ports.Bound]:
        found = ports.listening(self._pid, descendants=True)
        return [each for each in found if each.port != self._settings.management_port]

    def _locate(self, listeners: list[ports.Bound], waited: float) -> tuple[Records, tuple[str, int] | None]:
        """The records, and where to check the program's health if it has a port of its own."""
        settings = self._settings
        try:
            if not listeners and not (settings.advertise_port and self._is_served_elsewhere()):
                if waited < NO_PORT_SECONDS:
                    return (), None
                raise ConfigurationError(
                    f"it listens on no TCP port yet; if it is reached through another, {ports.NAME_THE_PORT}"
                )
            port, own = ports.choose_port(settings, listeners)
            if len({each.port for each in own}) > 1:
                own = []  # behind a proxy, with no telling which is the app's
            record = ports.describe(settings, self._discovery.backend, listeners)
            management = management_record(record, settings.management_port)
        except DiscoveryError as error:
            # A hook knows which port is the app's, and speaks for itself.
            if str(error) != self._problem and (not self._keeper.expects_hook or waited > NO_PORT_SECONDS):
                self._problem = str(error)
                logger.error("%r is not registered: %s", settings.name, error)
            return (), None
        address = own[0].local if own else ("127.0.0.1", port)
        reachable = own or ports.connects(address)
        return (record, management) if management else (record,), address if reachable else None

    def _is_served_elsewhere(self) -> bool:
        """On a Unix socket, or on a port that a process out of sight holds, as with `docker run`."""
        unix = False
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self._pid)
            family = [root, *root.children(recursive=True)]
            unix = any(each.laddr for process in family for each in process.net_connections("unix"))
        return unix or ports.connects(("127.0.0.1", self._settings.advertise_port or 0))
