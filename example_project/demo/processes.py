"""Child processes that end with the demo, however it ends."""

import os
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

START_SECONDS = 120


class DemoError(Exception):
    """Shown without a traceback."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Processes:
    """One process group, out of reach of the terminal's Ctrl-C, with a log for each member."""

    def __init__(self, log_folder: Path) -> None:
        self._log_folder = log_folder
        self._members: dict[str, subprocess.Popen[bytes]] = {}
        # The leader kills its group when this pipe closes, which it does even if we are killed.
        self._leader = subprocess.Popen(
            ["sh", "-c", "read line; kill -9 0"],
            stdin=subprocess.PIPE,
            preexec_fn=os.setpgrp,  # noqa: PLW1509 - no threads yet; process_group= needs 3.11
        )

    def start(self, name: str, *command: object) -> None:
        with self._log_path(name).open("wb") as log:
            self._members[name] = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: os.setpgid(0, self._leader.pid),  # noqa: PLW1509
            )

    def log(self, name: str) -> str:
        return self._log_path(name).read_text(errors="replace")

    def check(self) -> None:
        """Raise if any member has ended."""
        for name, process in self._members.items():
            if process.poll() is not None:
                raise self._error(name, f"ended with status {process.returncode}")

    def wait_until(self, name: str, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            self.check()
            if time.monotonic() > deadline:
                raise self._error(name, f"was not ready after {START_SECONDS} s")
            time.sleep(0.05)

    def close(self) -> None:
        """Kill them all. Their data is thrown away, so there is nothing to shut down gently."""
        self._leader.communicate()
        for process in self._members.values():
            process.wait()

    def _log_path(self, name: str) -> Path:
        return self._log_folder / f"{name}.log"

    def _error(self, name: str, what: str) -> DemoError:
        return DemoError(f"The demo's {name} {what}. Its log ends:\n{self.log(name)[-3000:]}")
