"""`@lifespan` outside a worker."""

import asyncio
import contextlib

import pytest

from celery_antflow import ConfigurationError, lifespan, limited_task
from celery_antflow.aio import lifespans
from celery_antflow.aio.lifespan import close


@pytest.fixture(autouse=True)
def _no_lifespans(monkeypatch):
    monkeypatch.setattr(lifespans, "_declared", {})
    yield
    close()


def test_eager_tasks_find_it_open_on_their_own_loop(new_app):
    loops = []

    @lifespan
    async def note_loop():
        loops.append(asyncio.get_running_loop())
        yield
        loops.clear()

    @limited_task(app=new_app())
    async def is_open():
        return loops == [asyncio.get_running_loop()]

    assert [is_open.delay().get() for _ in range(2)] == [True, True]
    close()
    assert not loops


async def no_yield():
    pass


async def with_argument(app):
    yield


@contextlib.asynccontextmanager
async def already_a_manager():
    yield


@pytest.mark.parametrize("function", [no_yield, with_argument, already_a_manager])
def test_anything_but_an_async_generator_without_arguments_is_refused(function):
    with pytest.raises(ConfigurationError, match="no arguments and one `yield`"):
        lifespan(function)
