"""Revoking and terminating calls that hold a permit, or wait for one."""

import pytest
from celery import chord
from celery.exceptions import ChordError

from celery_antflow import mutex, status
from tests.harness import Site, get_all, latch, wait_until
from tests.harness.lines import hold, line_up, parked


@pytest.fixture(scope="module")
def site():
    with Site("faults") as site:
        site.start_worker()
        yield site


@pytest.mark.parametrize("name", ["early", "late"])
@pytest.mark.parametrize("signal", ["SIGTERM", "SIGKILL"])
def test_a_terminated_holder_gives_its_permit_back(site, name, signal):
    holder = hold(site, getattr(site.tasks, name))
    (waiter,) = line_up(site.tasks.early, [1])
    holder.revoke(terminate=True, signal=signal)
    assert waiter.get(timeout=30) == 1
    wait_until(lambda: holder.state == "REVOKED")
    assert site.spans("work").order("n") == [0, 1]
    site.assert_no_leaks()


def test_a_revoked_waiter_fails_its_chord_while_the_mutex_is_still_held(site):
    hold(site)
    joined = chord([site.tasks.plain.s(1), site.tasks.early.s(2)])(site.tasks.collect.s())
    parked(joined.parent[1]).revoke()
    wait_until(lambda: joined.state == "FAILURE")
    assert isinstance(joined.result, ChordError)


def test_waiters_are_revoked_by_their_stamps(site):
    holder = hold(site)
    stamped, other = site.tasks.early.s(1), site.tasks.early.s(2)
    stamped.stamp(batch="a")
    other.stamp(batch="b")
    stamped, other = parked(stamped.delay()), parked(other.delay())
    site.app.control.revoke_by_stamped_headers({"batch": "a"})
    wait_until(lambda: stamped.state == "REVOKED")
    latch().open()
    assert get_all([holder, other]) == [0, 2]
    assert site.spans("work").order("n") == [0, 2]


def test_a_revoked_waiter_stays_revoked_when_every_worker_restarts(make_site):
    site = make_site("faults")
    site.start_worker()
    with mutex("m"):
        revoked, kept = line_up(site.tasks.early, [1, 2])
        revoked.revoke()
        wait_until(lambda: status(revoked.id) is None)
        site.stop_workers()
        site.start_worker()
    assert kept.get(timeout=30) == 2
    assert revoked.state == "REVOKED"
    assert site.spans("work").order("n") == [2]
    site.assert_no_leaks()
