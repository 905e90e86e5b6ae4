"""Many ordered keys at once, on a fleet that loses a worker."""

import itertools
import random

import pytest

from tests.harness import latch, wait_until


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_hundred_keys_keep_their_order_through_retries_priorities_and_a_kill(make_site):
    site = make_site("together", antflow_lease=6, antflow_send_timeout=30, task_ignore_result=True)
    task, chance = site.tasks.ordered, random.Random(0)
    workers = site.start_workers(4, pool="threads")
    task.delay("held", wait_for="go")
    (held,) = site.wait_for_spans(1, "work")
    for value, key in itertools.product(range(100), range(100)):
        attempts = 2 if chance.random() < 0.05 else 1
        task.apply_async([key, value, attempts], priority=chance.randrange(10))
        if (value, key) == (50, 0):
            next(worker for worker in workers if worker.name == held.worker).kill()
            latch().open()
    wait_until(lambda: len(set(site.spans("work", value=99).order("key"))) == 100, 150, interval=2)
    site.assert_no_leaks()
    runs = site.spans("work").by("key")
    assert len(runs.pop("held")) == 2
    for spans in runs.values():
        # A call that was cut short runs again, and a retry follows its first attempt.
        assert [value for value, _ in itertools.groupby(spans.order("value"))] == list(range(100))
        assert spans.finished().peak() == 1
