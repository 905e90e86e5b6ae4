"""A worker that cannot keep a task's promises does not start."""

import pytest

from celery_antflow import ConfigurationError


def refusal(site, **options):
    worker = site.start_worker(wait=False, **options)
    assert worker.wait(timeout=90) != 0
    assert " ready." not in worker.log
    return worker.log


def test_a_limited_task_stops_a_worker_without_install(make_site):
    log = refusal(make_site("forgot_install"))
    assert "deploy has limits" in log
    assert "Add celery_antflow.install(app)" in log


def test_an_async_task_stops_a_gevent_worker_and_names_a_pool_that_works(make_site):
    log = refusal(make_site("coroutines"), pool="gevent")
    assert "is an `async def` task" in log
    assert "--pool=threads" in log


def test_a_gevent_worker_on_other_queues_starts_and_fails_only_a_misdirected_call(make_site):
    site = make_site("coroutines")
    site.start_worker(pool="gevent", queues="mail")
    with pytest.raises(ConfigurationError, match="--pool=threads"):
        site.tasks.eventful.apply_async(queue="mail").get(timeout=30)
