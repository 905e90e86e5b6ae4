"""The store is away, slow or forgetful for a while."""

import contextlib
import time

import pytest

from celery_antflow import mutex
from tests.harness import get_all, latch, stays, wait_until
from tests.harness.lines import hold, line_up, reaches


@pytest.fixture
def open_site(make_site, store, link):
    def open_site(lease, workers=1, store_options=None, **options):
        site = make_site(
            "faults",
            antflow_store_url=store.url,
            antflow_store_options=store_options,
            antflow_lease=lease,
            # The sender is not cut off, and would otherwise enter these calls itself.
            antflow_send_to="broker",
        )
        site.start_workers(workers, settings={"antflow_store_url": link.url}, **options)
        return site

    return open_site


def assert_ran_once_in_turn(site, results):
    assert get_all(results) == list(range(len(results)))
    spans = site.spans("work")
    assert spans.order("n") == list(range(len(results)))
    assert spans.peak() == 1
    assert not any(spans.order("lost"))
    site.assert_no_leaks()


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_short_outage_during_a_call_and_as_it_ends_harms_nothing(open_site, link, fault):
    site = open_site(lease=10)
    results = [hold(site), *line_up(site.tasks.early, [1, 2])]
    getattr(link, fault)()
    stays(lambda: site.spans("work").running(), 1)
    latch().open()
    assert results[0].get(timeout=10) == 0
    stays(lambda: len(site.spans("work")) == 1, 1)
    link.heal()
    assert_ran_once_in_turn(site, results)


def test_a_restart_with_the_append_only_file_harms_nothing(open_site, store):
    site = open_site(lease=10)
    results = [hold(site), *line_up(site.tasks.early, [1, 2])]
    store.kill()
    store.start()
    results += line_up(site.tasks.early, [3])
    latch().open()
    assert_ran_once_in_turn(site, results)


def test_flushed_scripts_are_loaded_again(open_site, store):
    site = open_site(lease=10)
    results = [hold(site)]
    for n in (1, 2, 3):
        store.forget_scripts()
        results += line_up(site.tasks.early, [n])
    store.forget_scripts()
    latch().open()
    assert_ran_once_in_turn(site, results)
    assert not site.workers[0].problems()


def test_a_script_whose_reply_is_lost_takes_effect_once(open_site, link):
    site = open_site(lease=20)
    results = []
    for n in range(4):
        # One loss each for the call's entering and for its leaving.
        link.drop_replies(1, b'"enter"')
        results.append(site.tasks.early.delay(n, f"go-{n}"))
        site.wait_for_spans(n + 1, "work")
        link.drop_replies(1, b'"leave"')
        latch(f"go-{n}").open()
        wait_until(lambda: link.dropped == 2 * len(results))
    assert_ran_once_in_turn(site, results)


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_without_the_store_plain_calls_go_on_and_limited_ones_wait(open_site, link, fault):
    site = open_site(lease=30)
    getattr(link, fault)()
    results = [site.tasks.early.delay(n) for n in range(3)]
    assert get_all([site.tasks.plain.delay(n) for n in range(20)]) == list(range(20))
    assert site.app.control.ping(timeout=10, limit=1)
    site.workers[0].wait_for_log(f"The store at {link.url}")
    assert not site.spans("work")
    link.heal()
    assert_ran_once_in_turn(site, results)


def test_a_long_timeout_in_the_options_does_not_freeze_the_consumer(open_site, link):
    site = open_site(lease=600, store_options={"socket_timeout": 100})
    results = [site.tasks.early.delay(0)]
    get_all(results)
    link.stall()
    results.append(site.tasks.early.delay(1))
    assert get_all([site.tasks.plain.delay(n) for n in range(3)]) == [0, 1, 2]
    link.heal()
    assert_ran_once_in_turn(site, results)


@pytest.mark.slow
def test_a_warm_shutdown_waits_out_a_short_outage_to_report_its_last_call(open_site, link):
    site = open_site(lease=40)
    (worker,) = site.workers
    holder = hold(site, site.tasks.late)
    link.cut()
    worker.stop(wait=False)
    latch().open()
    stays(lambda: worker.alive, 9)
    link.heal()
    worker.wait()
    site.start_worker()
    assert_ran_once_in_turn(site, [holder, site.tasks.late.delay(1)])


@pytest.mark.slow
def test_a_worker_without_the_store_acks_nothing_and_prefetches_within_a_bound(open_site, link):
    site = open_site(lease=30)
    link.cut()
    for n in range(1100):
        site.tasks.early.apply_async((n,), ignore_result=True)
    site.workers[0].wait_for_log("cannot be reached")
    broker = site.redis.client
    wait_until(lambda: broker.hlen("unacked") >= 1000, 90)
    stays(lambda: broker.hlen("unacked") <= 1000 + 2 * 4, 1)
    site.workers[0].stop()
    assert broker.llen("celery") == 1100


def test_a_worker_can_start_before_its_store(make_site, store):
    site = make_site("faults", antflow_store_url=store.url)
    store.stop()
    site.start_worker()
    result = site.tasks.early.delay(0)
    assert site.tasks.plain.delay(1).get(timeout=30) == 1
    store.start()
    assert_ran_once_in_turn(site, [result])


def test_a_worker_cut_off_for_a_lease_ends_its_call_before_another_starts(open_site, link):
    site = open_site(lease=3)
    holder = hold(site, site.tasks.late)
    (cut_off,) = site.spans("work")
    site.start_worker()
    link.cut()
    site.wait_for_spans(2, "work", n=0)
    assert cut_off.pid not in site.workers[0].child_pids()
    link.heal()
    latch().open()
    assert holder.get(timeout=30) == 0
    assert len(site.spans("work").finished()) == 1
    site.assert_no_leaks()


@pytest.mark.parametrize("is_reaped", [False, True])
def test_a_long_outage_stops_only_exclusive_holders_and_the_others_are_counted_again(
    open_site, link, is_reaped
):
    site = open_site(lease=2, concurrency=6)
    tasks, (worker,) = site.tasks, site.workers
    running_on = [tasks.pair.delay(0, "go"), tasks.pair.delay(1, "go"), tasks.spared.delay(2, "go")]
    stopped = [tasks.late.delay(3, "go"), tasks.cautious.delay(4, "go")]
    doomed = {span.pid for span in site.wait_for_spans(5, "work") if span.n >= 3}
    # A process that holds a block has a lease, and so reaps others. It cannot end their calls.
    with mutex("other") if is_reaped else contextlib.nullcontext():
        link.cut()
        wait_until(lambda: not doomed & set(worker.child_pids()))
        if is_reaped:
            reaches("pending", stopped[0])
    link.heal()
    site.wait_for_spans(7, "work")
    (third,) = line_up(tasks.pair, [5])
    stays(lambda: not site.spans("work", n=5), 0.5)
    latch().open()
    assert get_all([*running_on, *stopped, third]) == list(range(6))
    lost = {span.n: span.lost for span in site.spans("work").finished()}
    assert lost == {0: True, 1: True, 2: True, 3: False, 4: False, 5: False}
    assert len(site.spans("work")) == 8
    site.assert_no_leaks()


def test_a_thread_that_cannot_be_ended_learns_that_its_permit_is_lost(open_site, link):
    site = open_site(lease=2, pool="threads")
    hold(site)
    link.cut()
    time.sleep(2)
    latch().open()
    assert site.wait_for_spans(1, "work", finished=True).order("lost") == [True]
    link.heal()
    assert site.tasks.early.delay(1).get(timeout=30) == 1
    assert site.spans("work", n=1).order("lost") == [False]
    site.assert_no_leaks()


@pytest.mark.slow
def test_after_an_outage_of_several_leases_the_line_goes_on(open_site, store):
    site = open_site(lease=2, workers=2)
    results = [hold(site, site.tasks.late), *line_up(site.tasks.late, [1, 2, 3])]
    store.stop()
    time.sleep(5)
    store.start()
    latch().open()
    assert get_all(results) == [0, 1, 2, 3]
    finished = site.spans("work").finished()
    assert finished.order("n") == [0, 1, 2, 3] and finished.peak() == 1
    site.assert_no_leaks()
