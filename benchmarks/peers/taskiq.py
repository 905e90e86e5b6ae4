"""Taskiq, whose worker has two processes with an event loop each."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from taskiq_redis import RedisStreamBroker

from benchmarks.peers import URL_VARIABLE, Peer, journal
from tests.harness import RedisServer


async def plain() -> None:
    journal.note(-1)


def make_broker(url: str = "") -> Any:
    """Of its Redis brokers, only this one acks, as the other contenders do."""
    # With a time-out, a read would fail in a worker that has been suspended for long.
    broker = RedisStreamBroker(url or os.environ[URL_VARIABLE], socket_timeout=None)
    broker.register_task(plain, "plain")
    return broker


@contextlib.contextmanager
def open_taskiq() -> Iterator[Peer]:
    with contextlib.ExitStack() as stack:
        server, runner = stack.enter_context(RedisServer()), stack.enter_context(asyncio.Runner())
        broker = make_broker(server.url)
        runner.run(broker.startup())
        stack.callback(lambda: runner.run(broker.shutdown()))

        async def send(task: str, arguments: Iterable[tuple[Any, ...]]) -> None:
            for args in arguments:
                await broker.find_task(task).kiq(*args)

        peer = Peer(server, [], lambda *call: runner.run(send(*call)))
        command = ["taskiq", "worker", f"{__name__}:make_broker", "--log-level", "WARNING"]
        peer.start_worker(stack, *command)
        yield peer
