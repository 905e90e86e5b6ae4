"""Pipelines on other queues, pools, serializers and brokers."""

from pathlib import PurePosixPath

import pytest

from celery_antflow import Pipeline, Stage
from tests.harness import RabbitMQ, get_all, latch, stays

# A stage registers its functions on every app, the shared site's too.
pytestmark = pytest.mark.filterwarnings("ignore:Task name .* is already registered")


def test_each_stage_can_have_its_own_workers_and_needs_no_result_backend(make_site):
    site = make_site("stages", result_backend=None, task_routes={"*.upload": {"queue": "up"}})
    up = site.start_worker(pool="solo", queues="up", wait=False)
    down = site.start_worker(queues="down")
    stages = [
        Stage("up", 2, [site.tasks.upload]),
        Stage("down", 2, [site.tasks.step, site.tasks.flaky.s(1, only=0)], queue="down", pull=True),
    ]
    bad, *good = Pipeline(stages).run(range(5))
    assert isinstance(bad.error, site.tasks.Refused)
    assert [result.value for result in good] == [1, 2, 3, 4]
    assert set(site.spans("upload").order("worker")) == {up.name}
    assert set(site.spans("step").order("worker")) == {down.name}
    site.assert_no_leaks()


def test_a_tasks_concurrency_counts_in_the_group_of_the_worker(make_site):
    site = make_site("stages")
    site.start_worker("--worker-group=gpu", pool="threads", concurrency=4)
    task = site.tasks.one_for_each_group
    direct = task.delay(100)
    site.wait_for_spans(1, "grouped")
    run = Pipeline([Stage("s", 3, [task])]).submit(range(3))
    stays(lambda: len(site.spans("grouped")) == 1, 0.5)
    latch().open()
    assert len(run.results(timeout=30)) == 3 and direct.get(timeout=30) == 100
    assert site.spans("grouped").peak() == 1


def test_pickled_items_go_through_a_gevent_worker_on_a_topic_exchange(make_site):
    site = make_site(
        "batches",
        task_serializer="pickle",
        result_serializer="pickle",
        accept_content=["pickle"],
        task_compression="gzip",
        task_send_sent_event=True,
        task_default_exchange_type="topic",
        task_default_routing_key="task.default",
    )
    site.start_worker(pool="gevent", concurrency=10)
    run = site.tasks.pipeline.submit([PurePosixPath("a"), {1}])
    latch("answer").open()
    site.wait_for_spans(4, "poll")
    latch("finished").open()
    assert [(result.item, result.value) for result in run.results(timeout=30)] == [
        (PurePosixPath("a"), "job-a"),
        ({1}, "job-{1}"),
    ]
    site.assert_no_leaks()


@pytest.mark.slow
def test_runs_and_chains_on_rabbitmq(make_site, closing):
    site = make_site("stages", broker_url=closing(RabbitMQ()).url)
    site.start_worker()
    tasks = site.tasks
    pipeline = Pipeline(
        [Stage("a", 1, [tasks.upload, tasks.retrying.s(1)]), Stage("b", 2, [tasks.add], pull=True)]
    )
    chains = [pipeline.s(n).delay() for n in (10, 11)]
    assert [result.value for result in pipeline.run(range(3))] == [1, 2, 3]
    assert get_all(chains) == [11, 12]
    assert site.spans("upload").peak() == 1
    site.assert_no_leaks()
