"""The process's lifespans, and whether each is open. The coroutines here run on the shared loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import os
from collections.abc import AsyncIterator, Callable

logger = logging.getLogger("celery_antflow")

Function = Callable[[], AsyncIterator[object]]

_declared: dict[str, Function] = {}


class _Open:
    """One task runs both halves of a lifespan, as a `TaskGroup` around its `yield` requires."""

    def __init__(self, name: str, function: Function) -> None:
        self.name = name
        self._settled = asyncio.Event()
        self._error: BaseException | None = None
        self._may_close = asyncio.Event()
        # In a context of its own, so that what it starts belongs to no call.
        self.task = contextvars.Context().run(asyncio.create_task, self._hold(function))

    @property
    def is_ready(self) -> bool:
        return self._settled.is_set() and not self.task.done()

    async def wait(self) -> None:
        await self._settled.wait()
        if self._error:
            raise self._error

    async def close(self) -> None:
        self._may_close.set()
        if not self._settled.is_set():
            self.task.cancel()
        await asyncio.wait([self.task])

    async def _hold(self, function: Function) -> None:
        try:
            async with contextlib.asynccontextmanager(function)():
                self._settled.set()
                await self._may_close.wait()
        except BaseException as error:
            if self._settled.is_set():
                logger.exception("The lifespan %s raised an error after its `yield`.", self.name)
            elif isinstance(error, Exception):
                self._error = error
            else:
                self._error = RuntimeError(f"The lifespan {self.name} raised {error!r}.")
        finally:
            self._settled.set()


_open: dict[str, _Open] = {}
# A forked child must not collect its parent's clients, whose sockets the two processes share.
_inherited: list[_Open] = []


def _after_fork() -> None:
    _inherited.extend(_open.values())
    _open.clear()


os.register_at_fork(after_in_child=_after_fork)


def declare(function: Function) -> None:
    # By name, so that a module that is imported again does not add its lifespan twice.
    name = f"{function.__module__}.{function.__qualname__}"
    _declared[name] = function


def are_declared() -> bool:
    return bool(_declared)


def has_any_open() -> bool:
    return bool(_open)


def are_open() -> bool:
    return all((each := _open.get(name)) and each.is_ready for name in tuple(_declared))


async def open_all() -> None:
    """Open, in order, those that are not open. One that has failed is tried again."""
    for name, function in tuple(_declared.items()):
        if name not in _open or _open[name].task.done():
            _open[name] = _Open(name, function)
        await _open[name].wait()


async def close_all() -> None:
    while _open:
        await _open.popitem()[1].close()
