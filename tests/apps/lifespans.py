"""An HTTP session that a lifespan opens and closes."""

import asyncio
import os
from pathlib import Path

import aiohttp
import billiard

from celery_antflow import lifespan
from tests.harness import latch, make_app, mark, span
from tests.harness.apps import WORKER_VARIABLE

app = make_app(install="WITHOUT_INSTALL" not in os.environ, imports=[__name__])
if "SPAWN" in os.environ:
    billiard.set_start_method("spawn", force=True)
    os.environ["FORKED_BY_MULTIPROCESSING"] = "1"
    app.conf.worker_pool_start_method = "spawn"
clients = {}


async def http():
    if Path("refuse").exists():
        raise ConnectionRefusedError("no service")
    async with aiohttp.ClientSession() as clients["http"]:
        with span("open"):
            await asyncio.sleep(0.1)
            yield
    await asyncio.to_thread(mark, "closed", is_closed=clients["http"].closed)


async def second():
    mark("second opens", after_first="http" in clients)
    yield
    mark("second closes", before_first=not clients["http"].closed)


# Lifespans are the whole process's, so the test's own process is left alone.
if WORKER_VARIABLE in os.environ:
    lifespan(http)
    lifespan(second)


@app.task
async def fetch(url, pause=False):
    if pause:
        with span("paused"):
            await latch().wait_async()
    async with clients["http"].get(url) as reply:
        return await reply.text()
