"""Two deployments that share one store, and were not given a namespace each."""

import pytest
from celery import Celery

from celery_antflow import control
from celery_antflow.send.brokers import plain_mark
from tests.harness import get_all, latch, stays
from tests.workers.busy.helpers import occupy, wait_until_in_store


def mark_of(url, **options):
    app = Celery(broker=url, broker_transport_options=options, set_as_current=False)
    return plain_mark(app.connection_for_read())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("redis://127.0.0.1", "rediss://user:secret@localhost:1/0"),
        ("redis://127.0.0.1/3", "redis+socket:///tmp/redis.sock?virtual_host=3"),
        ("amqp://127.0.0.1", "pyamqp://guest@localhost//"),
    ],
)
def test_one_broker_has_one_mark_under_all_its_names(one, other):
    assert mark_of(one) == mark_of(other)


def test_databases_prefixes_and_virtual_hosts_have_marks_of_their_own():
    urls = ["redis://127.0.0.1", "redis://127.0.0.1/1", "redis://127.0.0.1/10"]
    urls += ["amqp://127.0.0.1", "amqp://127.0.0.1/staging"]
    assert len({*map(mark_of, urls), mark_of(urls[0], global_keyprefix="staging")}) == 6


def test_a_call_runs_only_on_its_own_broker_and_the_workers_say_that_limits_are_shared(make_site):
    site = make_site("busy")
    production = site.start_worker(concurrency=1)
    occupy(site, 1)
    results = wait_until_in_store([site.tasks.never_waits.delay(n) for n in range(3)])

    prefix = {"broker_transport_options": {"global_keyprefix": "staging:"}}
    staging = site.start_worker(settings=prefix)
    staging.wait_for_log("its own antflow_namespace")
    stays(lambda: not site.spans("never_waits"), 0.5)
    assert any("antflow_namespace" in finding.message for finding in control.doctor(timeout=0.5))

    latch("slots").open()
    get_all(results)
    assert set(site.spans("never_waits").order("worker")) == {production.name}
