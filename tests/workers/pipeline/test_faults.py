"""Runs outlive their workers, their clients and an outage of the store."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery.exceptions import WorkerLostError

from celery_antflow import (
    AntflowError,
    AsyncExecutor,
    Pipeline,
    Stage,
    StoreUnavailable,
    TooManyDeliveries,
)
from celery_antflow.apps import store_for
from celery_antflow.store import overview, runs
from tests.harness import Process, Proxy, latch, wait_until

# A stage registers its functions on every app, the shared site's too.
pytestmark = pytest.mark.filterwarnings("ignore:Task name .* is already registered")


def open_latches(*names):
    for name in names:
        latch(name).open()


def test_polling_goes_on_with_the_same_job_after_worker_and_client_are_killed(make_site, closing):
    site = make_site("batches", antflow_lease=3)
    first = site.start_worker()
    command = [sys.executable, "-c", "from tests.apps.batches import launch; launch()"]
    client = closing(Process(command, site.directory / "client.log", env=site.env()))
    site.wait_for_spans(2, "poll", timeout=60)
    (listed,) = runs.listed(store_for(site.app), 0, 9)
    run = site.tasks.pipeline.attach(listed["id"])
    wait_until(lambda: run.stats().total == 3)
    first.kill()
    client.kill()

    second = site.start_worker()
    assert set(site.wait_for_spans(2, "poll", worker=second.name).order("job")) == {
        "job-0",
        "job-1",
    }
    open_latches("answer", "finished")
    assert [result.value for result in run.results(timeout=30)] == ["job-0", "job-1", "job-2"]
    assert sorted(site.spans("submit").order("n")) == [0, 1, 2]
    assert run.stats().is_cut_short
    site.assert_no_leaks()
    assert site.spans("complete") == []


def test_an_early_ack_step_fails_with_its_worker_and_is_not_run_twice(make_site):
    site = make_site("batches", antflow_lease=3)
    run = site.tasks.pipeline.submit(["slow"])
    assert run.stats().stages["batch"].message == "Waiting for a worker on queue celery"
    first = site.start_worker()
    site.wait_for_spans(1, "submit")
    first.kill()
    site.start_worker()
    (result,) = run.results(timeout=30)
    assert (type(result.error), result.stage) == (WorkerLostError, "batch")
    site.wait_for_spans(1, "complete")
    assert len(site.spans("submit")) == 1
    site.assert_no_leaks()


def test_a_step_that_recorded_its_result_is_not_failed_when_its_worker_dies(make_site, closing):
    site = make_site("batches", antflow_lease=3)
    proxy = closing(Proxy(site.redis))
    first = site.start_worker(settings={"antflow_store_url": proxy.url})
    run = site.tasks.pipeline.submit(["slow"])
    (submitting,) = site.wait_for_spans(1, "submit")
    # The pool process never hears back, so the gate never sees the step end.
    proxy.drop_replies(containing=b'"report"', hang_up=False)
    latch("submitted").open()
    store = store_for(site.app)
    wait_until(lambda: store.client.exists(store.key("items")))
    first.kill()
    site.start_worker()
    open_latches("answer", "finished")
    assert run.results(timeout=30)[0].value == "job-slow"
    assert site.spans("submit").order("task_id") == [submitting.task_id]
    site.assert_no_leaks()


@pytest.mark.slow
def test_a_part_that_keeps_killing_its_worker_fails_its_item_and_the_run_goes_on(make_site):
    site = make_site("stages", antflow_lease=3)
    tasks = site.tasks
    stages = [
        Stage("split", 1, [tasks.count_to], fan_out=True),
        Stage("read", 1, [tasks.poisoned.s(victim="worker")], pull=True),
    ]
    run = Pipeline(stages).submit([3, 1])
    for _ in range(2):
        victim = site.start_worker(concurrency=1, wait=False)
        wait_until(lambda victim=victim: not victim.alive, timeout=60)
    site.start_worker(concurrency=1)
    poison, fine = run.results(timeout=60)
    assert (type(poison.error), poison.stage, fine.value) == (TooManyDeliveries, "read", [0])
    assert site.spans("poisoned").order("n") == [0, 1, 1, 2, 0]
    site.assert_no_leaks()


def test_a_run_goes_on_through_an_outage_and_lost_replies(make_site, make_redis, closing):
    proxy = closing(Proxy(make_redis()))
    site = make_site("stages", antflow_store_url=proxy.url)
    site.start_worker()
    steps = [site.tasks.step.s(wait_for="go"), site.tasks.add]
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(Pipeline([Stage("s", 2, steps, queue_capacity=1)]).run, range(8))
        site.wait_for_spans(2, "step")
        proxy.cut()
        latch().open()
        site.wait_for_spans(2, "step", finished=True)
        site.workers[0].wait_for_log("waits to record its end")
        proxy.heal()
        proxy.drop_replies(3, containing=b'"report"')
        site.wait_for_spans(3, "step")
        proxy.drop_replies(3, containing=b'"items"')
        assert [result.value for result in running.result(60)] == list(range(1, 9))
    assert sorted(site.spans("step").order("n")) == list(range(8))
    site.assert_no_leaks()


def test_a_submit_that_lost_the_store_goes_on_under_the_same_id(make_site, make_redis, closing):
    proxy = closing(Proxy(make_redis()))
    site = make_site("stages", antflow_store_url=proxy.url)
    pipeline = Pipeline([Stage("s", 2, [site.tasks.add])])

    def cut_midway():
        yield from range(160)
        proxy.cut()
        yield from range(160, 250)

    with pytest.raises(StoreUnavailable):
        pipeline.submit(cut_midway(), run_id="once")
    proxy.heal()
    site.assert_no_leaks()
    assert pipeline.attach("once").stats().total == 150
    stats = pipeline.submit(range(250), run_id="once").stats()
    assert stats.total == stats.stages["s"].waiting == 250


def test_the_executor_waits_out_a_short_outage_of_the_backend(make_site, make_redis, closing):
    backend = make_redis()
    proxy = closing(Proxy(backend))
    site = make_site("stages", result_backend=proxy.url)
    site.start_worker(pool="threads", settings={"result_backend": backend.url})

    async def main():
        async with AsyncExecutor() as executor:
            call = executor.submit(site.tasks.step, 1, wait_for="go")
            await asyncio.to_thread(site.wait_for_spans, 1, "step")
            proxy.cut()
            latch().open()
            assert not (await asyncio.wait([call], timeout=1))[0]
            proxy.heal()
            return await call

    assert asyncio.run(main()) == 1


def test_a_full_store_refuses_a_run(make_site):
    site = make_site("stages")
    pipeline = Pipeline([Stage("s", 2, [site.tasks.add])])
    store_for(site.app).client.config_set("maxmemory", 1)
    with pytest.raises(StoreUnavailable, match="takes no more items"):
        pipeline.submit([1])


def test_a_finished_run_is_gone_after_result_expires(make_site):
    site = make_site("stages", result_expires=1, antflow_lease=1)
    pipeline = Pipeline([Stage("s", 1, [site.tasks.add])])
    run = pipeline.submit(range(3))
    store = store_for(site.app)
    run.cancel()

    def is_gone():
        overview.catch_up(store)
        return not store.client.keys(store.key("*run*"))

    wait_until(is_gone)
    with pytest.raises(AntflowError, match="result_expires"):
        run.stats()
