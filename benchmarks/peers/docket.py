"""Docket, a task queue for asyncio that also parks a call in Redis until its limit has room."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from docket import ConcurrencyLimit, Docket

from benchmarks.apps import HOLD_SECONDS
from benchmarks.peers import Peer, journal
from tests.harness import RedisServer, wait_until

_ONE_AT_A_TIME = ConcurrencyLimit(max_concurrent=1)


async def mutex(number: int, limit: ConcurrencyLimit = _ONE_AT_A_TIME) -> None:
    await asyncio.to_thread(journal.note, number, HOLD_SECONDS)


async def plain() -> None:
    journal.note(-1)


#: What `docket worker` loads.
tasks = [mutex, plain]


@contextlib.contextmanager
def open_docket(*options: str, workers: int = 1) -> Iterator[Peer]:
    with contextlib.ExitStack() as stack:
        server, runner = stack.enter_context(RedisServer()), stack.enter_context(asyncio.Runner())
        docket = runner.run(Docket(url=server.url).__aenter__())
        stack.callback(lambda: runner.run(docket.__aexit__(None, None, None)))
        for task in tasks:
            docket.register(task)

        async def send(task: str, arguments: Iterable[tuple[Any, ...]]) -> None:
            for args in arguments:
                await docket.add(task)(*args)

        peer = Peer(server, [], lambda *call: runner.run(send(*call)))
        command = ["docket", "worker", "--tasks", f"{__name__}:tasks", "--url", server.url]
        for _ in range(workers):
            peer.start_worker(stack, *command, "--logging-level", "WARNING", *options)
        wait_until(lambda: len(runner.run(docket.workers())) == workers, 120)
        yield peer
