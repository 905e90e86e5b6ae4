"""Dramatiq, whose worker has a process for each core, with 8 threads in each."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.peers import URL_VARIABLE, Peer, journal
from tests.harness import RedisServer


def plain() -> None:
    journal.note(-1)


def make_broker(url: str) -> Any:
    broker = RedisBroker(url=url)
    dramatiq.actor(plain, broker=broker)
    return broker


def set_up() -> None:
    """What `dramatiq` calls in each of its processes."""
    dramatiq.set_broker(make_broker(os.environ[URL_VARIABLE]))


@contextlib.contextmanager
def open_dramatiq() -> Iterator[Peer]:
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(RedisServer())
        broker = make_broker(server.url)

        def send(task: str, arguments: Iterable[tuple[Any, ...]]) -> None:
            for args in arguments:
                broker.get_actor(task).send(*args)

        peer = Peer(server, [], send)
        peer.start_worker(stack, "dramatiq", f"{__name__}:set_up")
        yield peer
