"""Child processes that log to a file and never outlive the tests."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from tests.harness.waiting import TIMEOUT, wait_until


def free_port():
    """Return a loopback port that nothing listens on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_program(*names):
    """Return the path of the first of these programs on PATH. A missing one fails the test."""
    for name in names:
        if path := shutil.which(name):
            return path
    raise RuntimeError(f"{' or '.join(names)} is not on PATH; `scripts/test --all` installs it.")


class Process:
    """A command in a process group of its own, with its output appended to `log_path`."""

    def __init__(self, command, log_path, *, env=None, cwd=None):
        self.log_path = Path(log_path)
        with self.log_path.open("ab") as log:
            self._log_start = log.tell()
            self._popen = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self._popen.pid
        # If the tests are killed, this pipe closes without a line, and the group goes with them.
        self._watchdog = subprocess.Popen(
            ["sh", "-c", f"read line || kill -9 -{self.pid}"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()

    @property
    def log(self):
        """All that the process has printed so far."""
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    @property
    def alive(self):
        return self._popen.poll() is None

    def wait_for_log(self, text, timeout=TIMEOUT):
        """Wait until the log has `text`. Fails at once if the process ends without it."""
        __tracebackhide__ = True
        wait_until(lambda: text in self.log or not self.alive, timeout, message=lambda: self.log)
        assert text in self.log, f"It ended before it logged {text!r}:\n{self.log}"

    def wait(self, timeout=TIMEOUT):
        """Wait for the main process to end, and return its exit code."""
        return self._popen.wait(timeout)

    def signal(self, number):
        """Signal the main process alone."""
        self._popen.send_signal(number)

    def freeze(self):
        """Stop the whole group, as a suspended machine would."""
        os.killpg(self.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self.pid, signal.SIGCONT)

    def kill(self):
        """Kill the whole group at once. Safe to call again."""
        if self._watchdog.returncode is not None:
            return
        # macOS answers EPERM for a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._popen.wait()
        self._watchdog.communicate(b"\n")
