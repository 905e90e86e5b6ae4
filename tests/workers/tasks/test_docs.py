"""The Python examples of a page run in order, as one program, in eager mode."""

import asyncio
from types import SimpleNamespace

import pytest

from celery_antflow.aio import lifespan, lifespans
from celery_antflow.store import clock
from tests.harness.pages import examples


class Api:
    """A remote service whose jobs are done at the second look."""

    looks = 0

    def is_done(self, job_id):
        self.looks += 1
        return self.looks > 1

    async def is_done_async(self, job_id):
        return self.is_done(job_id)

    def complete(self, prompt):
        return SimpleNamespace(status=200, tokens_used=900)


@pytest.mark.parametrize("page", ["docs/limits.md", "docs/calls.md", "docs/asyncio.md"])
def test_the_examples_run(new_app, page, monkeypatch, request):
    monkeypatch.setattr(lifespans, "_declared", {})
    request.addfinalizer(lifespan.close)
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(min(seconds, 0.01)))
    app = new_app(task_eager_propagates=True)
    clock.skipping_sleeps.add(app.conf.antflow_store_url)
    assert examples(page)
    names = {"__name__": "shop", "app": app, "api": Api()}
    for example in examples(page):
        exec(compile(example, page, "exec"), names)
