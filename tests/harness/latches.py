"""Latches hold a task until the test lets it go. They are files, so they work without the store."""

import asyncio
import time
from urllib.parse import quote

from tests.harness.apps import current_directory

ALL_OPEN = "all-latches-open"


def latch(name="go"):
    """Return the latch of this name, in a task or in the test. It starts closed."""
    return Latch(name, current_directory())


class Latch:
    def __init__(self, name, directory):
        self._path = directory / f"latch-{quote(str(name), safe='')}"
        self._all_open = directory / ALL_OPEN

    @property
    def is_open(self):
        return self._path.exists() or self._all_open.exists()

    def open(self):
        self._path.touch()

    def close(self):
        self._path.unlink(missing_ok=True)

    def wait(self, timeout=100):
        for pause in self._pauses(timeout):
            time.sleep(pause)

    async def wait_async(self, timeout=100):
        for pause in self._pauses(timeout):
            await asyncio.sleep(pause)

    def _pauses(self, timeout):
        start = time.monotonic()
        while not self.is_open:
            waited = time.monotonic() - start
            if waited > timeout:
                raise TimeoutError(f"Nobody opened {self._path.name} in {timeout} s.")
            # Hundreds of tasks may wait at once, so a long wait looks less often.
            yield min(0.005 + waited / 20, 0.1)
