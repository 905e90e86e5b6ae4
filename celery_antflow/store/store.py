"""One namespace in one Redis, and the three ways in which a process talks to it.

- `Store.run` and `Store.call` are the ordinary way. They borrow a connection from a small pool.
- `Store.try_quickly` skips the pool, which costs more than a short script does. It gives up at the
  first difficulty, so its caller must be able to fall back on the ordinary way.
- `Store.connection` gives one thread a connection of its own, with its own time-out. Use it for a
  read that blocks, and for work that must never queue for the pool, such as renewing a lease.
"""

from __future__ import annotations

import abc
import contextlib
import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from redis import ResponseError

from celery_antflow.errors import StoreUnavailable, StoreUpgrading
from celery_antflow.settings import Settings
from celery_antflow.store import clock, migrations, protocol
from celery_antflow.store.redis import lua
from celery_antflow.store.redis.connection import Connector
from celery_antflow.store.redis.failures import STORE_ERRORS, explain
from celery_antflow.store.redis.scripts import Scripts

FORMAT = 2
# A program may take permits in blocks alone, and have no worker to migrate its store.
_SCRIPTS_THAT_MIGRATE = ("hold", "holds", "take_rates", "adjust_rate")


class ScriptRunner(abc.ABC):
    """Runs the scripts in `lua/`. Its methods raise `StoreUnavailable` when the store fails."""

    @abc.abstractmethod
    def run(self, script: str, arguments: Mapping[str, Any], *payloads: bytes) -> Any:
        """Run a Lua script. Leave None out of `arguments`: Lua reads JSON's null as true."""

    def call(self, script: str, arguments: Mapping[str, Any], *payloads: bytes) -> Any:
        """Run a script that answers in JSON. An empty list comes back as `{}`."""
        return json.loads(self.run(script, arguments, *payloads)) or {}

    def call_twice(self, script: str, arguments: Mapping[str, Any], *payloads: bytes) -> Any:
        """Like `call`, with a second try, since the first may only have met a stale connection."""
        with contextlib.suppress(StoreUnavailable):
            return self.call(script, arguments, *payloads)
        return self.call(script, arguments, *payloads)


class Store(ScriptRunner):
    """Opens no connection until it is used. Safe to share between threads, and across a fork."""

    def __init__(self, settings: Settings, *, timeout: float = 5, max_connections: int = 8) -> None:
        self.settings = settings
        self.is_in_memory = settings.scheme == "memory"
        self._root = f"antflow:{{{settings.namespace}}}:"
        self._timeout, self._max_connections = timeout, max_connections
        self._connector = Connector(settings)
        self._scripts = Scripts(may_use_functions=not self.is_in_memory)
        #: For plain commands. Use it inside `explaining`.
        self.client = self._connector.client(timeout, max_connections)
        self._quick = self.connection(timeout)
        self._quick_lock = threading.Lock()

    def key(self, name: str) -> str:
        """Return the full key for one that docs/architecture.md lists."""
        return f"{self._root}{FORMAT}:{name}"

    def run(self, script: str, arguments: Mapping[str, Any], *payloads: bytes) -> Any:
        values = self._values(arguments, payloads)
        try:
            with self.explaining():
                return self._scripts.run(self.client.execute_command, script, values)
        except StoreUpgrading:
            if script not in _SCRIPTS_THAT_MIGRATE or not migrations.migrate(self.call):
                raise
        return self.run(script, arguments, *payloads)

    def try_quickly(self, script: str, arguments: Mapping[str, Any], *payloads: bytes) -> Any:
        """Like `Connection.try_quickly`. It also returns None while another thread is using it."""
        if not self._quick_lock.acquire(blocking=False):
            return None
        try:
            return self._quick.try_quickly(script, arguments, *payloads)
        finally:
            self._quick_lock.release()

    def connection(self, timeout: float, *, is_timeout_fixed: bool = False) -> Connection:
        """Return a connection for one thread. It connects at first use, and the caller closes it.

        `timeout` bounds each connect and each read. A time-out in `antflow_store_options` replaces
        it, unless `is_timeout_fixed`.
        """
        return Connection(self, timeout, is_timeout_fixed)

    def close(self) -> None:
        self._quick.close()
        self.client.close()

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the errors of `client` into `StoreUnavailable`."""
        try:
            yield
        except STORE_ERRORS as error:
            raise self._explain(error) from error
        except BaseException:
            # A soft time limit or Ctrl-C can strike inside redis-py. The pool may then have lost a
            # connection, or hold one with an unread reply, so it is replaced.
            self.client = self._connector.client(self._timeout, self._max_connections)
            raise

    def _values(self, arguments: Mapping[str, Any], payloads: tuple[bytes, ...]) -> tuple[Any, ...]:
        now = clock.now_ms(self.settings.store_url) if self.is_in_memory else ""
        return 1, f"{self._root}meta", now, protocol.encode(arguments), *payloads

    def _explain(self, error: BaseException) -> StoreUnavailable:
        if found := re.search(r"ANTFLOW_FORMAT (\S+)", str(error)):
            return migrations.format_error(found[1], FORMAT, self.settings)
        explained = explain(error, self.settings)
        return StoreUnavailable(lua.locate(str(explained)), explained.transient)


class Connection(ScriptRunner):
    """A connection that one thread has to itself. After a failure it connects again.

    Under gevent a socket belongs to the real thread that opened it, so only that thread may use or
    close this object.
    """

    def __init__(self, store: Store, timeout: float, is_timeout_fixed: bool) -> None:
        self._store = store
        self._timeout, self._is_timeout_fixed = timeout, is_timeout_fixed
        self._idle: Any = None
        self._last_command: tuple[Any, ...] = ()
        self._last_packed: Any = None

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, script: str, arguments: Mapping[str, Any], *payloads: bytes) -> Any:
        store = self._store
        values = store._values(arguments, payloads)
        with self._explaining():
            return store._scripts.run(self._send, script, values)

    def try_quickly(self, script: str, arguments: Mapping[str, Any], *payloads: bytes) -> Any:
        """Like `run`, but return None after any failure. The script may have run even so."""
        store = self._store
        command = store._scripts.command(script, store._values(arguments, payloads))
        try:
            return self._send(*command, may_repeat=not payloads)
        except STORE_ERRORS:
            return None

    def execute(self, *command: object) -> Any:
        """Send a plain command, and return the reply as Redis gives it."""
        with self._explaining():
            return self._send(*command)

    def close(self) -> None:
        connection, self._idle = self._idle, None
        if connection:
            connection.disconnect()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        self._close_if_stale()
        try:
            yield
        except STORE_ERRORS as error:
            raise self._store._explain(error) from error

    def _close_if_stale(self) -> None:
        """An idle socket is readable only if the server has hung up, as in a restart."""
        try:
            if self._idle and self._idle.can_read():
                self.close()
        except STORE_ERRORS:
            self.close()

    def _send(self, *command: Any, may_repeat: bool = False) -> Any:
        # The connection is put back only once its whole reply has been read. If a signal's error
        # interrupts this method, the next command therefore cannot read this one's reply.
        connection, self._idle = self._idle, None
        if connection is None or connection.pid != os.getpid():
            connection = self._store._connector.connection(self._timeout, self._is_timeout_fixed)
        if command == self._last_command:
            packed = self._last_packed
        else:
            packed = connection.pack_command(*command)
            if may_repeat:
                # A loop around `rate_limit()` sends the same command each time.
                self._last_command, self._last_packed = command, packed
        try:
            connection.connect()
            connection.send_packed_command(packed)
            reply = connection.read_response()
        except ResponseError:
            self._idle = connection
            raise
        except STORE_ERRORS:
            connection.disconnect()
            raise
        self._idle = connection
        return reply
