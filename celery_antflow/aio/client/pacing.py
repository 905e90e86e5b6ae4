"""Spreads a crowd of coroutines over many turns of their loop, so that others get theirs too."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

_MOST_IN_ONE_TURN = 32


@dataclass
class _Line:
    callbacks: deque[Callable[[], object]] = field(default_factory=deque)
    is_due: bool = False


_lines: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Line] = weakref.WeakKeyDictionary()


def call_in_turn(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Like `loop.call_soon_threadsafe`, but it does nothing if the loop has closed."""
    if not loop.is_closed():
        line = _lines.get(loop) or _lines.setdefault(loop, _Line())
        line.callbacks.append(callback)
        _schedule(loop, line)


async def take_turn() -> None:
    turn = asyncio.get_running_loop().create_future()
    wake(turn)
    await turn


def wake(future: asyncio.Future[None]) -> None:
    """End the wait for this future, in its turn. Any thread may call it."""
    call_in_turn(future.get_loop(), functools.partial(_end_wait, future))


def _end_wait(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _schedule(loop: asyncio.AbstractEventLoop, line: _Line) -> None:
    if line.callbacks and not line.is_due:
        line.is_due = True
        with contextlib.suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(_serve, loop, line)


def _serve(loop: asyncio.AbstractEventLoop, line: _Line) -> None:
    for _ in range(min(len(line.callbacks), _MOST_IN_ONE_TURN)):
        line.callbacks.popleft()()
    line.is_due = False
    _schedule(loop, line)
