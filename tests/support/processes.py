"""Real processes for tests, each in a process group of its own so that nothing outlives the test."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from discovery.testing.waiting import wait_until
from tests.support.ports import is_listening

BIN = Path(sys.executable).parent
TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def unavailable(reason):
    """Skip the test; in CI, where everything is installed, fail it."""
    if os.environ.get("TESTS_ALLOW_NO_SKIP"):
        pytest.fail(reason)
    pytest.skip(reason)


def require(program, how):
    """The path of a program that tests need. `how` says how to get it."""
    search = os.pathsep.join([str(BIN), str(TOOLS), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(program, path=search) or unavailable(f"{program} is not installed: {how}")


class Process:
    def __init__(self, *command, env=None, cwd=None):
        descriptor, self._log = tempfile.mkstemp(prefix="discovery-test-", suffix=".log")
        self.command = [str(part) for part in command]
        self.popen = subprocess.Popen(
            self.command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **{k: str(v) for k, v in (env or {}).items()}},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        os.close(descriptor)
        self.pid = self.popen.pid
        self._last_output = None

    @property
    def output(self):
        if self._last_output is not None:
            return self._last_output
        return Path(self._log).read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def wait_for(self, condition, timeout=60, what=""):
        """Wait for a condition, but not for a process that has died."""

        def check():
            alive = self.running
            result = condition()
            assert result or alive, f"{self.command} ended with {self.popen.returncode}:\n{self.output}"
            return result

        return wait_until(check, timeout, what)

    def wait_for_port(self, port, timeout=60):
        self.wait_for(lambda: is_listening(port), timeout, f"port {port}")
        return self

    def wait_for_output(self, text, timeout=60):
        self.wait_for(lambda: text in self.output, timeout, repr(text))
        return self

    def signal(self, number):
        self.popen.send_signal(number)

    def signal_group(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def wait(self, timeout=30):
        return self.popen.wait(timeout)

    def close(self):
        """Kill the whole group. The output goes to the test's report."""
        if self._last_output is None:
            self.signal_group(signal.SIGKILL)
            self.wait()
            self._last_output = self.output
            os.unlink(self._log)
            print(f"--- {' '.join(self.command)[:200]}\n{self._last_output[-4000:]}")

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()
