"""The examples of the pages on sending and migrating, on real workers."""

import time

import pytest

from celery_antflow import control, status
from tests.harness import Site, get_all, latch


@pytest.fixture(scope="module")
def site():
    with Site("sending_docs", antflow_send_timeout=30) as site:
        site.start_workers(2, pool="threads", concurrency=4)
        yield site


def test_the_sending_page(site, monkeypatch):
    # The examples' tasks would end at once, so each waits at a paused limit until its `get`.
    limits = [
        "semaphore:sending.rebuild_index/unique",
        "semaphore:sending.sync/unique",
        "semaphore:sending.render/debounce",
        "mutex:deploy-prod",
    ]
    for limit in limits:
        control.pause(limit)
    get = site.app.AsyncResult.get

    def resume_and_get(result, **options):
        if limits:
            control.resume(limits.pop(0))
        return get(result, **options)

    monkeypatch.setattr(site.app.AsyncResult, "get", resume_and_get)
    exec(site.tasks.sending_uses, dict(site.tasks.sending))
    assert not limits


def test_the_recipe_for_celery_singleton(site):
    rebuild_index = site.tasks.migrating["rebuild_index"]
    first, other = rebuild_index.delay(1, "ana"), rebuild_index.delay(2, "ana")
    site.wait_for_spans(2, "work")
    assert rebuild_index.delay(1, "ben").id == first.id
    latch().open()
    assert get_all([first, other]) == [1, 2] and len(site.spans("work")) == 2


def test_the_recipe_for_celery_once(site):
    sync = site.tasks.migrating["sync"]
    first = sync.delay("docs", "a")
    site.wait_for_spans(1, "work")
    second, third = sync.delay("docs", "b"), sync.delay("docs", "c")
    assert first.id != second.id == third.id and status(second.id).state == "pending"
    latch().open()
    get_all([first, second])
    assert len(site.spans("work")) == 2 and site.spans("work").peak() == 1


def test_the_recipe_for_a_lock_with_retry(site):
    deploy = site.tasks.migrating["deploy"]
    results = [deploy.delay(version, "test") for version in range(10)]
    latch().open()
    assert get_all(results) == list(range(10))
    assert len(site.spans("work")) == 10 and site.spans("work").peak() == 1


def test_the_recipe_for_rate_limit(site):
    latch().open()
    sent_at = time.monotonic()
    get_all([site.tasks.migrating["send_mail"].delay(n) for n in range(9)])
    assert all(run.start - sent_at >= n / 4 - 0.01 for n, run in enumerate(site.spans("work")))
