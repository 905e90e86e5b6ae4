"""Strict rates and leaky buckets, at the gate and in blocks."""

import random

import pytest

from celery_antflow.limits.needs import Need
from celery_antflow.store.records import need_record
from tests.store.rig import HOUR, call, calls, rate, semaphore


@pytest.fixture
def starts(rig):
    """Hours from the test's beginning to each grant."""
    hours, beginning = [], rig.now
    rig.observer = lambda process, grant: hours.append(round((rig.now - beginning) / HOUR, 3))
    return hours


def take(rig, *needs, **fields):
    return rig.store.run("take_rates", {"needs": list(map(need_record, needs)), **fields})


def adjust(rig, need, **fields):
    rig.store.call("adjust_rate", {"need": need_record(need), **fields})


def test_a_burst_passes_at_once_and_then_calls_are_evenly_spaced(rig, starts):
    rig.worker(slots=10).enter(*calls(5, rate(4, burst=2)))
    rig.advance(HOUR)
    assert starts == [0, 0, 0.25, 0.5, 0.75]


def test_calls_that_fall_due_behind_busy_workers_do_not_start_in_a_burst(rig, starts):
    worker = rig.worker(slots=0)
    worker.enter(*calls(3, rate(4, burst=1)))
    rig.advance(2 * HOUR)
    worker.slots = 10
    rig.advance(HOUR)
    assert starts == [2, 2.25, 2.5]


def test_a_throttled_backlog_holds_no_shared_permit(rig):
    worker = rig.worker()
    worker.enter(*calls(5, rate(1, key="a"), semaphore(2)))
    worker.enter(call("other", rate(1, key="b"), semaphore(2)))
    assert list(worker.running) == ["c0", "other"]


def test_a_call_back_from_a_snooze_pays_again_and_passes_those_that_wait_for_it(rig, starts):
    worker = rig.worker()
    worker.enter(*calls(2, rate(1), Need("task", "poll", 1)))
    rig.advance(HOUR)
    worker.finish("c0", how="snooze", delay=0)
    rig.advance(200)
    worker.finish("c0")
    rig.advance(HOUR)
    assert (rig.started, starts) == (["c0", "c0", "c1"], [0, 1, 2])


def test_a_requeued_call_that_loses_its_permit_does_not_block_the_rate_of_the_holder(rig):
    worker = rig.worker()
    worker.enter(*calls(2, rate(1), semaphore(2)))
    rig.advance(HOUR)
    worker.finish("c0", how="requeue")
    worker.enter(call("lowers the limit", semaphore(1)))
    rig.advance(HOUR)
    worker.finish("c1", how="snooze", delay=0)
    rig.advance(HOUR)
    assert list(worker.running) == ["c1"]


def test_several_budgets_are_charged_together_or_not_at_all(rig):
    requests, tokens = rate(2, "requests"), rate(10, "tokens", cost=6)
    assert take(rig, requests, tokens)
    assert not take(rig, requests, tokens)
    assert take(rig, requests, look=True)
    assert take(rig, requests)
    assert not take(rig, requests)


def test_the_short_way_does_not_jump_a_line(rig):
    assert take(rig, rate(10, cost=5))
    rig.process().hold("heavy", rate(10, cost=10))
    assert not take(rig, rate(10))


def test_an_adjustment_counts_once_and_a_refund_lets_a_waiter_in(rig, starts):
    process = rig.process()
    for _ in range(2):
        adjust(rig, rate(10), amount=10, id="estimate")
    process.hold("b", rate(10, cost=5))
    adjust(rig, rate(10), amount=-5, id="refund")
    rig.settle()
    assert starts == [0]


def test_a_backoff_holds_those_who_already_wait(rig, starts):
    rig.worker().enter(*calls(2, rate(4, burst=1)))
    rig.process().hold("b", rate(4, burst=1))
    adjust(rig, rate(4, burst=1), backoff=HOUR)
    rig.advance(2 * HOUR)
    assert starts == [0, 1, 1.25]


def test_a_block_that_waits_for_one_budget_sits_out_a_backoff_on_the_other(rig, starts):
    first, second = rate(1, "first"), rate(1, "second")
    assert take(rig, second)
    rig.process().hold("b", first, second)
    adjust(rig, first, backoff=2 * HOUR)
    rig.advance(3 * HOUR)
    assert starts == [2]


@pytest.mark.parametrize("change", [{"amount": 1e300, "id": "a"}, {"backoff": 1e300}])
def test_an_absurd_adjustment_still_leaves_a_bucket_that_expires(rig, change):
    adjust(rig, rate(1), **change)
    assert not take(rig, rate(1))
    rig.now += 90_000 * HOUR
    rig.assert_forgets_all()


def test_a_rate_of_zero_holds_calls_until_another_is_declared(rig):
    worker = rig.worker()
    adjust(rig, rate(0), amount=-1, id="a")
    worker.enter(call("c", rate(0)))
    rig.advance(HOUR)
    assert not rig.started
    worker.enter(call("raises", rate(2)))
    assert rig.started == ["c", "raises"]


def test_a_rate_with_no_burst_admits_all_at_once_and_never_more_in_a_period(rig, starts):
    rig.worker(slots=30).enter(*calls(25, rate(10)))
    rig.advance(2 * HOUR)
    assert starts == [0] * 10 + [1] * 10 + [2] * 5


@pytest.mark.parametrize("seed", range(3))
def test_a_strict_rate_is_never_passed_is_nearly_reached_and_stays_small(redis_rig, seed):
    rig, dice, admitted, longest = redis_rig, random.Random(seed), [], 0
    for _ in range(1200):
        rig.now += dice.randrange(HOUR // 60)
        while take(rig, rate(150, cost=(cost := dice.choice([1, 1, 3])))):
            admitted += [rig.now] * cost
            if dice.random() < 0.3:
                break
        longest = max(longest, rig.store.client.strlen(rig.store.key("limit:rate:r")))
    assert all(
        later - first >= HOUR for first, later in zip(admitted, admitted[150:], strict=False)
    )
    assert len(admitted) / (admitted[-1] - admitted[0]) * HOUR >= 0.95 * 150
    assert longest < 1000


def test_a_refund_comes_off_the_charge_that_it_corrects(rig):
    token = take(rig, rate(10, cost=5), token=True)
    rig.now += HOUR // 2
    assert take(rig, rate(10, cost=5))
    adjust(rig, rate(10), amount=-5, id="refund", charged=token.decode())
    assert take(rig, rate(10, cost=5))
    rig.now += HOUR // 2
    assert not take(rig, rate(10))
