"""Limits over two prefork workers."""

import pytest
from celery import chain, chord
from celery.exceptions import TaskRevokedError

from celery_antflow import WaitTimeout, status
from tests.harness import Site, get_all, latch, wait_until
from tests.workers.gate.helpers import final_state, hold_mutex, message_of, wait_in_line


@pytest.fixture(scope="module")
def shared_site():
    with Site("gate") as site:
        site.start_workers(2, concurrency=3)
        yield site


@pytest.fixture
def site(shared_site):
    yield shared_site
    shared_site.assert_no_leaks()


def test_contending_calls_all_run_with_no_retry_and_no_error(site):
    results = [site.tasks.locked.delay(n, seconds=0.005) for n in range(50)]
    assert get_all(results) == list(range(50))
    spans = site.spans("locked")
    assert (len(spans), spans.peak()) == (50, 1)
    assert spans.order("token") == sorted(set(spans.order("token")))
    assert [worker.problems() for worker in site.workers] == [[], []]


def test_a_function_limit_is_reached_and_never_passed(site):
    results = [site.tasks.pair.delay(n, wait="go") for n in range(12)]
    site.wait_for_spans(2, "pair")
    wait_until(lambda: message_of(results[-1]) == "Waiting for concurrency slot (limit: 2)")
    assert results[-1].state == "PENDING"
    latch().open()
    get_all(results)
    assert site.spans("pair").peak() == 2
    # A call leaves the store a moment after its result is stored.
    wait_until(lambda: status(results[-1].id) is None)


def test_one_tenants_backlog_holds_up_neither_another_tenant_nor_a_plain_task(site):
    backlog = [site.tasks.for_tenant.delay("a", n, wait="go") for n in range(500)]
    assert get_all([site.tasks.for_tenant.delay("b", "b"), site.tasks.plain.delay(1)]) == ["b", 1]
    assert len(site.spans("tenant", who="a")) == 1
    wait_until(lambda: message_of(backlog[-1]) == "Waiting for semaphore tenant[a] (limit: 1)")
    latch().open()
    get_all(backlog, timeout=90)
    assert site.spans("tenant", who="a").peak() == 1


def test_a_function_sizes_each_key(site):
    results = [site.tasks.for_plan.delay(who, wait="go") for who in ("free", "paid") * 5]
    site.wait_for_spans(4, "plan")
    latch().open()
    get_all(results)
    peaks = {who: spans.peak() for who, spans in site.spans("plan").by("who").items()}
    assert peaks == {"free": 1, "paid": 3}


def test_costs_add_up_to_the_size(site):
    results = [site.tasks.weighted.delay(cost, wait="go") for cost in (3, 2)]
    site.wait_for_spans(2, "weighted")
    results += [site.tasks.weighted.delay(cost, seconds=0.02) for cost in (5, 1, 4, 2, 3, 1)]
    latch().open()
    get_all(results)
    assert site.spans("weighted").peak("cost") == 5


def test_a_chord_in_a_chain_calls_back_once_with_results_in_order(site):
    header = [site.tasks.pair.si(n, wait="go") for n in range(20)]
    result = chain(site.tasks.plain.si(), chord(header, site.tasks.collect.s())).delay()
    site.wait_for_spans(2, "pair")
    latch().open()
    assert result.get(timeout=30) == list(range(20))
    assert len(site.spans("collect")) == 1
    assert site.spans("pair").peak() == 2


def test_an_urgent_call_goes_next_and_the_others_keep_their_order(site):
    hold_mutex(site)
    results = [site.tasks.locked.apply_async((n,), priority=6) for n in range(1000)]
    wait_in_line(*results)
    line = sorted(range(1000), key=lambda n: status(results[n].id).position)
    urgent = wait_in_line(site.tasks.locked.apply_async(("urgent",), priority=0))
    later = [site.tasks.locked.apply_async(("later",), priority=6) for _ in range(20)]
    assert message_of(urgent) == "Waiting for mutex m"
    latch("holder").open()
    get_all(later, timeout=90)
    assert site.spans("locked").order("n") == ["holder", "urgent", *line, *["later"] * 20]


def test_an_arrival_that_races_a_release_is_never_stranded(site):
    # Each mutex gets just two calls, so no later arrival could cover for a missed hand-over.
    for first in range(0, 1000, 20):
        names = [f"race-{n}" for n in range(first, first + 20) for _ in range(2)]
        get_all([site.tasks.locked.delay(name=name) for name in names])
    assert len(site.spans("locked")) == 2000


@pytest.mark.parametrize("how", ["success", "retry", "requeue", "replace"])
def test_a_call_that_comes_round_again_does_not_wait_for_itself(site, how):
    assert site.tasks.end_by.delay(how).get(timeout=30) == {"replace": "replaced"}.get(how, how)
    assert len(site.spans("end_by")) == (2 if how in ("retry", "requeue") else 1)


@pytest.mark.parametrize("how", ["error", "ignore", "reject", "exit"])
def test_the_permit_comes_back_however_a_call_ends(site, how):
    site.tasks.end_by.delay(how)
    site.wait_for_spans(1, "end_by")
    assert site.tasks.locked.delay("next").get(timeout=10) == "next"
    assert len(site.spans("end_by")) == 1


def test_a_call_whose_key_cannot_be_computed_fails_alone(site):
    bad = site.tasks.for_order.apply_async(({},), link_error=site.tasks.note_error.s())
    with pytest.raises(KeyError):
        bad.get(timeout=30)
    site.tasks.for_order.delay({"id": 1}).get(timeout=30)
    assert len(site.spans("order")) == 1
    assert site.wait_for_spans(1, "errback").order("error") == ["KeyError"]


def test_a_wait_can_time_out(site):
    hold_mutex(site)
    with pytest.raises(WaitTimeout, match="did not get mutex:m"):
        site.tasks.impatient.delay().get(timeout=30)
    latch("holder").open()
    assert not site.spans("impatient")


def test_a_skipped_call_is_revoked_with_the_rest_of_its_chain(site):
    hold_mutex(site)
    last = (site.tasks.skipping.si() | site.tasks.plain.si()).delay()
    assert (final_state(last.parent), final_state(last)) == ("REVOKED", "REVOKED")
    with pytest.raises(TaskRevokedError, match="skipped: mutex:m was taken"):
        last.get(timeout=30)
    latch("holder").open()
    assert not site.spans("skipping")


def test_only_the_latest_waiter_runs(site):
    hold_mutex(site)
    results = [wait_in_line(site.tasks.latest.delay(n)) for n in range(4)]
    latch("holder").open()
    assert [final_state(result) for result in results] == ["REVOKED"] * 3 + ["SUCCESS"]
    assert site.spans("latest").order("n") == [3]


def test_a_waiter_is_revoked_by_its_stamp(site):
    hold_mutex(site)
    doomed = wait_in_line(site.tasks.locked.s("doomed").stamp(batch="b7").delay())
    site.app.control.revoke_by_stamped_headers({"batch": "b7"})
    assert final_state(doomed) == "REVOKED"
    latch("holder").open()


def test_heavy_calls_spread_over_the_workers_and_light_ones_flow(site):
    tasks = site.tasks
    results = [task.delay(wait="go") for task in (tasks.render, tasks.train) * 5]
    assert len(site.wait_for_spans(2, "heavy").by("worker")) == 2
    assert get_all([tasks.plain.delay(n) for n in range(10)]) == list(range(10))
    latch().open()
    get_all(results)
    assert [spans.peak() for spans in site.spans("heavy").by("worker").values()] == [1, 1]


def test_calls_on_one_worker_get_different_slots(site):
    results = [site.tasks.on_gpu.delay(wait="go") for _ in range(10)]
    running = site.wait_for_spans(4, "gpu")
    assert [sorted(spans.order("slot")) for spans in running.by("worker").values()] == [[0, 1]] * 2
    latch().open()
    get_all(results)


def test_a_plain_task_can_snooze(site):
    assert site.tasks.plain_snoozer.delay().get(timeout=30) == "awake"
    assert site.spans("snoozer").order("snoozes") == [0, 1, 2]
