"""A rate that falls when a service refuses calls, and climbs again while it does not."""

import collections

import pytest

from benchmarks.service import Request, SlidingWindow, TokenBucket
from celery_antflow import RateLimit
from celery_antflow.store import rates
from celery_antflow.store.families import read_families
from celery_antflow.store.overview import Overview
from celery_antflow.store.records import need_record
from tests.store.rig import call, calls

API = RateLimit("api", 200, per=1, adaptive=True)


def take(rig, limit=API):
    return rig.store.run("take_rates", {"needs": [need_record(limit.fixed_need())]})


def refuse(rig, limit=API, seconds=0):
    rates.backoff(rig.store, limit.fixed_need(), seconds)


def current_rate(rig, limit=API):
    [record] = Overview(rig.store).limits_named(limit.fixed_need().id)
    return record["rate"]


def use_fully(rig, seconds, limit=API):
    for _ in range(seconds * 10):
        rig.now += 100
        while take(rig, limit):
            pass


def test_the_refusals_of_one_moment_count_as_one(rig):
    for _ in range(5):
        refuse(rig)
        rig.now += 10
    assert current_rate(rig) == 120
    rig.now += 1000
    refuse(rig)
    assert current_rate(rig) == 72


def test_refusals_that_arrive_during_the_pause_count_as_one_too(rig):
    refuse(rig, seconds=3)
    rig.now += 2900
    refuse(rig)
    assert current_rate(rig) == 120 and not take(rig)
    rig.now += 200
    assert take(rig)


@pytest.mark.parametrize(("min_rate", "floor"), [(None, 2), (50, 50)])
def test_it_never_falls_below_its_floor(rig, min_rate, floor):
    limit = RateLimit("api", 200, per=1, adaptive=True, min_rate=min_rate)
    for _ in range(12):
        refuse(rig, limit)
        rig.now += 1000
    assert current_rate(rig, limit) == floor


def test_it_climbs_only_while_it_is_used_and_stops_at_its_ceiling(rig):
    limit = RateLimit("api", 10, per=1, adaptive=True)
    refuse(rig, limit)
    rig.now += 60_000
    assert current_rate(rig, limit) == 6
    use_fully(rig, 2, limit)
    assert 6 < current_rate(rig, limit) < 10
    use_fully(rig, 12, limit)
    assert current_rate(rig, limit) == 10


def test_an_operators_value_is_the_new_ceiling(rig):
    limit = RateLimit("api", 10, per=1, adaptive=True)
    refuse(rig, limit)
    rig.override("rate:api", size=4)
    assert current_rate(rig, limit) == 4
    rig.override("rate:api", size=15)
    assert current_rate(rig, limit) == 6
    use_fully(rig, 18, limit)
    assert current_rate(rig, limit) == 15


def test_each_key_learns_its_own_rate_and_the_family_adds_them_up(rig):
    one, other = API.key("one"), API.key("other")
    refuse(rig, one)
    assert take(rig, other)
    assert (current_rate(rig, one), current_rate(rig, other)) == (120, 200)
    assert [family.current_rate for family in read_families(rig.store)] == [320]
    rig.assert_forgets_all()


def test_calls_that_were_ready_before_a_fall_start_at_the_lower_rate(rig):
    """Every worker was busy, so all of them had passed the throttle without being charged."""
    worker = rig.worker(slots=0)
    worker.enter(*calls(40, RateLimit("api", 40, per=1, adaptive=True).fixed_need()))
    refuse(rig, RateLimit("api", 40, per=1, adaptive=True))
    worker.slots = 100
    rig.advance(1000)
    assert 22 <= len(rig.started) <= 26
    rig.advance(1000)
    assert sorted(rig.started) == sorted(f"c{n}" for n in range(40))
    rig.assert_ends_clean()


def test_a_cost_that_fits_the_ceiling_waits_for_a_low_rate_and_does_not_fail(rig):
    refuse(rig)
    rig.worker().enter(*calls(2, API.cost(200).fixed_need()))
    rig.advance(1000)
    assert rig.started == ["c0"]
    rig.advance(1000)
    assert (rig.started, rig.fates) == (["c0", "c1"], {})


def test_code_that_is_no_longer_adaptive_gets_its_whole_rate_back(rig):
    refuse(rig)
    rig.now += 1000
    worker = rig.worker(slots=64)
    worker.enter(call("first", RateLimit("api", 200, per=1).fixed_need()))
    worker.enter(*calls(40, RateLimit("api", 200, per=1).fixed_need()))
    assert len(rig.started) == 41


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "retry_after"), [(SlidingWindow, 0), (TokenBucket, 1)])
def test_it_finds_a_hidden_limit_and_follows_it(redis_rig, kind, retry_after):
    """Eight callers, whose requests take 25 ms, on the rig's clock."""
    rig, service, replies = redis_rig, kind(), collections.deque()
    for hidden in (20, 10, 20):
        settled_at = rig.now / 1000 + 15
        for _ in range(30 * 40):
            rig.now += 25
            while replies:
                if not replies.popleft():
                    refuse(rig, seconds=retry_after)
            while len(replies) < 8 and take(rig):
                replies.append(service.serves(rig.now / 1000, hidden))
                service.requests.append(Request(rig.now / 1000, replies[-1]))
        served = [request.is_served for request in service.requests if request.at > settled_at]
        assert sum(served) / 15 >= 0.8 * hidden
        assert served.count(False) <= 0.03 * len(served)
