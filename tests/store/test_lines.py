"""Who gets a permit, and when."""

import pytest

from celery_antflow.limits.needs import Need
from celery_antflow.store.records import tag
from tests.store.rig import HOUR, call, calls, mutex, semaphore


def test_a_line_grants_by_priority_and_then_by_arrival(rig):
    worker = rig.worker()
    worker.enter(*calls(3, mutex()), call("low", mutex(), priority=5), call("next", mutex()))
    worker.enter(call("urgent", mutex(), priority=-5))
    rig.assert_ends_clean()
    assert rig.started == ["c0", "urgent", "c1", "c2", "next", "low"]


def test_a_leave_hands_the_same_worker_its_next_call(rig):
    worker = rig.worker()
    worker.enter(*calls(2, mutex()))
    assert [claim["id"] for claim in worker.finish("c0")["claims"]] == ["c1"]


def test_a_grant_says_whether_its_leave_is_awaited(rig):
    rig.worker().enter(
        call("alone", mutex("a")),
        call("skipping", mutex("b"), on_conflict="skip"),
        *calls(2, mutex()),
    )
    assert [grant["id"] for grant in rig.grants if "awaited" in grant] == ["skipping", "c0"]


def test_light_calls_do_not_overtake_a_heavy_one(rig):
    worker = rig.worker()
    worker.enter(call("first", semaphore(3)), call("heavy", semaphore(3, cost=3)))
    worker.enter(call("light", semaphore(3)))
    assert rig.started == ["first"]
    rig.assert_ends_clean()
    assert rig.started == ["first", "heavy", "light"]


def test_fractional_costs_fill_a_limit_exactly_and_all_come_back(rig):
    worker = rig.worker(slots=20)
    size = 3_000_001
    worker.enter(*calls(7, semaphore(size, cost=size / 7)), call("all", semaphore(size, cost=size)))
    assert len(worker.running) == 7
    rig.assert_ends_clean()
    assert rig.started[-1] == "all"


def test_one_tenants_backlog_stays_out_of_the_shared_line(rig):
    shared = Need("task", "report", 2)
    worker = rig.worker()
    worker.enter(*calls(5, shared, semaphore(1, key="a")))
    worker.enter(call("other", shared, semaphore(1, key="b")))
    assert list(worker.running) == ["c0", "other"]


def test_slots_are_the_lowest_free_numbers(rig):
    worker = rig.worker()
    worker.enter(*calls(5, semaphore(3)))
    worker.finish("c1", "c0")
    assert {name: grant["slot"] for name, grant in worker.running.items()} == {
        "c2": 2,
        "c3": 0,
        "c4": 1,
    }


def test_the_size_last_declared_wins_and_older_waiters_drain(rig):
    worker = rig.worker(slots=10)
    worker.enter(*calls(5, semaphore(1)))
    worker.enter(call("raised", semaphore(3)))
    assert list(worker.running) == ["c0", "c1", "c2"]
    worker.enter(call("lowered", semaphore(1)))
    worker.finish("c0", "c1")
    assert list(worker.running) == ["c2"]
    rig.assert_ends_clean()
    assert len(rig.started) == 7


def test_a_limit_lowered_under_ready_calls_holds_when_they_are_claimed(rig):
    worker = rig.worker(slots=0)
    worker.enter(*calls(3, semaphore(3)))
    worker.enter(call("lowered", semaphore(1)))
    worker.slots = 4
    worker.exchange()
    assert list(worker.running) == ["c0"]
    rig.assert_ends_clean()
    assert rig.started == ["c0", "c1", "c2", "lowered"]


def test_a_head_that_no_longer_fits_fails_and_the_line_goes_on(rig):
    worker = rig.worker()
    worker.enter(call("first", semaphore(3)), call("heavy", semaphore(3, cost=3)))
    worker.enter(call("light", semaphore(2)))
    assert rig.fates == {"heavy": "too_costly"}
    assert list(worker.running) == ["first", "light"]


@pytest.mark.parametrize(
    ("on_conflict", "started", "fates"),
    [
        ("wait", ["c0", "c1", "c2"], {}),
        ("skip", ["c0"], {"c1": "skipped", "c2": "skipped"}),
        ("latest", ["c0", "c2"], {"c1": "superseded"}),
    ],
)
def test_a_call_that_finds_its_mutex_taken_does_as_it_was_told(rig, on_conflict, started, fates):
    rig.worker().enter(*calls(3, mutex(), on_conflict=on_conflict))
    rig.assert_ends_clean()
    assert (rig.started, rig.fates) == (started, fates)


def test_a_waiter_gives_up_at_its_time_out_and_frees_what_it_had(rig):
    worker = rig.worker()
    worker.enter(call("holder", semaphore(1)))
    worker.enter(call("hasty", mutex(), semaphore(1), timeout=HOUR, timeout_fate="timed_out"))
    worker.enter(call("behind", mutex()))
    rig.advance(HOUR - 1)
    assert rig.fates == {}
    rig.advance(1)
    assert rig.fates == {"hasty": "timed_out"}
    assert list(worker.running) == ["holder", "behind"]


def test_a_snoozing_call_keeps_its_permits_and_frees_its_slot(rig):
    worker = rig.worker(slots=1)
    worker.enter(*calls(2, mutex()), call("other"))
    worker.finish("c0", how="snooze", delay=HOUR)
    worker.finish("other")
    rig.advance(HOUR - 1)
    assert rig.started == ["c0", "other"]
    rig.advance(1)
    assert worker.running["c0"]["snoozes"] == 1


def test_long_snoozes_that_end_close_together_are_woken_as_one_and_never_early(rig):
    worker = rig.worker()
    worker.enter(*calls(2, semaphore(2)))
    rig.advance(-rig.now % 25)
    worker.finish("c0", how="snooze", delay=2001)
    worker.finish("c1", how="snooze", delay=2024)
    rig.advance(2024)
    assert not worker.running
    rig.advance(1)
    assert set(worker.running) == {"c0", "c1"}


def test_a_revoked_waiter_leaves_its_line_and_a_revoked_holder_never_comes_back(rig):
    worker = rig.worker()
    worker.enter(*calls(3, mutex()))
    worker.exchange(revoke=[tag("task", "c0"), tag("task", "c1")])
    assert rig.fates == {"c1": "revoked"}
    worker.finish("c0", how="snooze", delay=HOUR)
    rig.assert_ends_clean()
    assert (rig.started, rig.fates) == (["c0", "c2"], {"c0": "revoked", "c1": "revoked"})


def test_a_per_worker_semaphore_spreads_heavy_calls_and_lets_light_ones_flow(rig):
    gpu = semaphore(1, per_worker=True)
    one, other = rig.worker(), rig.worker()
    one.enter(*calls(4, gpu), call("light"))
    rig.settle()
    assert (list(one.running), list(other.running)) == (["c0", "light"], ["c1"])
    rig.assert_ends_clean()
    assert len(rig.started) == 5


def test_calls_keep_their_turns_whatever_they_cost_on_a_worker(rig):
    worker, shared = rig.worker(slots=0), semaphore(1)
    for n, cost in enumerate([1, 1, 2, 3]):
        worker.enter(call(f"c{n}", shared, semaphore(3, "gpu", per_worker=True, cost=cost)))
    rig.advance(1000)
    worker.slots = 1
    worker.exchange()
    rig.assert_ends_clean()
    assert rig.started == ["c0", "c1", "c2", "c3"]


def test_calls_too_heavy_for_an_operators_size_on_a_worker_hold_up_no_light_one(rig):
    worker, shared = rig.worker(slots=0), semaphore(1)
    heavy, light = (semaphore(2, "gpu", per_worker=True, cost=cost) for cost in (2, 1))
    worker.enter(*calls(3, shared, heavy), call("light", shared, light))
    rig.override("semaphore:gpu", size=1)
    worker.slots = 1
    worker.exchange()
    rig.advance(1000)
    assert rig.started == ["light"]
    rig.override("semaphore:gpu", reset=True)
    rig.assert_ends_clean()
    assert rig.started == ["light", "c0", "c1", "c2"]


def test_any_text_names_its_own_limit(rig):
    names = [
        "",
        " ",
        "a",
        "a:b",
        "{a}",
        "a\n",
        "a\0",
        "a\0b",
        '"',
        "\\",
        "é",
        "e\u0301",
        "😀",
        "%s",
    ]
    names += ["[]", "a@b", "\x7f", "\u2028", "x" * 1024]
    needs = [mutex(name) for name in names] + [semaphore(1, key=name) for name in names]
    worker = rig.worker(slots=100, routes=["é|{q}\n"])
    for prefix in ("first", "é~second"):
        worker.enter(*(call(f"{prefix}{n}", need, route="é|{q}\n") for n, need in enumerate(needs)))
    assert [list(grant["slots"]) for grant in rig.grants] == [[need.id] for need in needs]
    worker.exchange(revoke=[tag("task", "é~second0")])
    rig.assert_ends_clean()
    assert rig.fates == {"é~second0": "revoked"}
    assert len(rig.started) == 2 * len(needs) - 1
