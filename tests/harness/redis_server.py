"""A private Redis or Valkey server."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.harness.processes import Process, find_program, free_port

#: Names the server's program, to test on another than the first on PATH.
SERVER_VARIABLE = "ANTFLOW_TEST_SERVER"


def server_program():
    return os.environ.get(SERVER_VARIABLE) or find_program("redis-server", "valkey-server")


def skip_on_redis_6(reason):
    """For a test of something that this oldest supported server does not have."""
    import pytest  # Workers load this module too, and start sooner without pytest.

    if " v=6." in subprocess.check_output([server_program(), "--version"], text=True):
        pytest.skip(f"Redis 6.2 {reason}.")


class ScriptsRun(NamedTuple):
    calls: int
    microseconds: int


class RedisServer:
    """A running server on a free loopback port. Use it in a `with`, or call `close`.

    Keyword arguments are lines of redis.conf, with `_` for `-`: `maxmemory_policy="allkeys-lru"`.
    It keeps nothing over a restart, unless `appendonly="yes"` is among them.
    """

    _flags = ()
    _ready = "eady to accept connections"

    def __init__(self, **config):
        self.port = self._choose_port()
        self.directory = Path(tempfile.mkdtemp(prefix="antflow-redis-"))
        config = {"bind": "127.0.0.1", "port": self.port, "save": '""', **self._config(), **config}
        (self.directory / "redis.conf").write_text(
            "".join(f"{name.replace('_', '-')} {value}\n" for name, value in config.items())
        )
        #: For looking at the server and steering it. Replies are text.
        self.client = redis.Redis(
            "127.0.0.1",
            self.port,
            decode_responses=True,
            socket_timeout=30,
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            **self._client_options(config),
        )
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        """Start again on the same port and files, after `stop` or `kill`."""
        self.process = Process(
            [server_program(), self.directory / "redis.conf", *self._flags],
            self.directory / "log",
            cwd=self.directory,
        )
        self.process.wait_for_log(self._ready)

    def stop(self):
        """Shut down cleanly."""
        self.process.signal(signal.SIGTERM)
        self.process.wait()
        self.kill()

    def kill(self):
        self.process.kill()
        self.client.close()

    def restart(self):
        self.stop()
        self.start()

    def scripts_run(self):
        """Return how much Lua has run, as scripts and as functions."""
        stats = self.client.info("commandstats")
        found = [stats.get(f"cmdstat_{name}", {}) for name in ("eval", "evalsha", "fcall")]
        return ScriptsRun(*(sum(it.get(field, 0) for it in found) for field in ("calls", "usec")))

    def forget_scripts(self):
        self.client.script_flush()
        with contextlib.suppress(redis.ResponseError):  # Redis 6.2 has no functions.
            self.client.function_flush()

    def freeze(self):
        """Keep connections open, but answer nothing."""
        self.process.freeze()

    def thaw(self):
        self.process.thaw()

    def close(self):
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _choose_port(self):
        return free_port()

    def _config(self):
        return {}

    def _client_options(self, config):
        return {"password": config.get("requirepass")}
