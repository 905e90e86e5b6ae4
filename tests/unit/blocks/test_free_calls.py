"""A cost of 0 takes nothing and waits for nothing, wherever a cost can be given."""

import asyncio

import pytest

from celery_antflow import (
    ConfigurationError,
    RateLimit,
    Semaphore,
    call_rate_has_capacity,
    concurrency_limit,
    control,
    limited_task,
    rate_limit,
)
from celery_antflow.tasks.plans import plan_for

db = Semaphore("db", 1)
api = RateLimit("api", 1, per=3600)


@pytest.fixture
def app(new_app):
    """Both limits admit nobody."""
    app = new_app()
    control.pause("semaphore:db")
    api.backoff(3600)
    return app


def test_a_cost_function_that_returns_nothing_leaves_its_limit_out(app):
    @limited_task(
        app=app,
        semaphore=db.cost(lambda rows: rows),
        throttle=api.cost(lambda rows: rows),
        wait_timeout=0,
    )
    def export(rows):
        return "done"

    def needs(rows):
        return [need.id for need in plan_for(export, (rows,), {}, {}, "default").needs]

    assert (needs(0), needs(1)) == ([], ["rate:api", "semaphore:db"])
    assert export.delay(0).get() == export(0) == "done"
    assert export.delay(1).failed()


def test_a_semaphore_for_one_call(app):
    @app.task
    def report():
        return "done"

    assert report.apply_async(semaphore=db.cost(0)).get() == "done"
    assert report.apply_async(semaphore={"name": "db", "size": 1, "cost": 0}).get() == "done"


def test_blocks(app):
    local = RateLimit("local", 1, per=3600, scope="process")
    local.backoff(3600)

    async def enter():
        async with concurrency_limit(db.cost(0), timeout=0), rate_limit(api.cost(0), timeout=0):
            return "done"

    with concurrency_limit(db.cost(0), timeout=0) as permit, rate_limit(api.cost(0), local.cost(0)):
        assert not permit.lost and not permit.slots
    assert asyncio.run(enter()) == "done"


def test_a_free_block_does_not_fall_back_on_the_tasks_call_rate(app):
    @limited_task(app=app, call_rate=1, call_rate_period=3600)
    def fetch():
        with rate_limit(api.cost(0)):
            is_untouched = call_rate_has_capacity()
        RateLimit(f"{fetch.name}/calls", 1, per=3600).backoff(3600)
        return is_untouched, call_rate_has_capacity(0), call_rate_has_capacity(1)

    assert fetch() == (True, True, False)


def test_a_negative_cost_is_refused():
    with pytest.raises(ConfigurationError, match="0 or more"):
        db.cost(-1)
