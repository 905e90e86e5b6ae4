"""A new worker beside an older one, whose lease keeps the store in its older format."""

import uuid

import pytest

from tests.harness import RabbitMQ, get_all, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_it_leaves_limited_calls_to_the_older_one_and_runs_plain_tasks(make_site, closing, broker):
    settings = {"broker_url": closing(RabbitMQ()).url} if broker == "rabbitmq" else {}
    site, own_queue = make_site("two_releases", **settings), uuid.uuid4().hex
    old = site.start_worker(pool="threads", concurrency=8, released=True)
    assert site.tasks.wide.delay(-1).get(timeout=30) == -1
    new = site.start_worker(pool="threads", concurrency=1, queues=["celery", own_queue])
    new.wait_for_log("waits for the older workers")

    shared = []

    def has_met_a_limited_call():
        shared.extend(site.tasks.wide.delay(n) for n in range(4))
        return ".wide[" in new.log

    wait_until(has_met_a_limited_call, interval=0.5)
    get_all(shared, timeout=120)
    assert set(site.spans("work").order("worker")) == {old.name}

    # Nobody else takes these, and they are more than its prefetch.
    kept = [site.tasks.wide.apply_async((n,), queue=own_queue) for n in range(10)]
    assert site.tasks.plain.apply_async((1,), queue=own_queue).get(timeout=60) == 1
    assert not site.spans("work", worker=new.name)
    old.stop()
    assert get_all(kept, timeout=90) == list(range(10))
    assert len(site.spans("work", worker=new.name)) == 10
