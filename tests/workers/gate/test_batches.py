"""A batch takes one slot and runs its function once, and each of its calls ends by itself."""

import pytest
from celery import chord
from celery.exceptions import TimeLimitExceeded

from celery_antflow import TooManyDeliveries
from tests.harness import Site, get_all, latch, wait_until
from tests.harness.lines import parked
from tests.workers.gate.helpers import final_state, monitor


def start_worker(site, *flags, **options):
    """Calls that are sent before the store knows a worker's group gather apart from later ones."""
    site.start_worker(*flags, **options)
    site.tasks.single.delay().get(timeout=30)


@pytest.fixture(scope="module")
def site():
    with Site("batching") as site:
        start_worker(site, "-E", concurrency=2)
        yield site


def batches(site):
    return [sorted(numbers) for numbers in site.spans("batch").order("ns")]


def assert_each_call_ends_by_itself(site, task):
    site.reset()
    results = [task.delay(n) for n in (1, -2, 3, 4)]
    assert [final_state(each) for each in results] == ["SUCCESS", "FAILURE", "SUCCESS", "SUCCESS"]
    handlers = site.wait_for_spans(4, "handler")
    told = {span.of: span.value for span in handlers}
    assert [told[each.id] for each in results] == [2, "KeyError(-2)", 6, 8]
    assert [repr(each.result) for each in results] == ["2", "KeyError(-2)", "6", "8"]
    assert batches(site) == [[-2, 1, 3, 4]]
    site.assert_no_leaks()


@pytest.mark.parametrize("name", ["double", "double_async"])
def test_each_call_has_its_own_result_and_handlers(site, name):
    assert_each_call_ends_by_itself(site, getattr(site.tasks, name))


def test_each_call_is_a_task_of_its_own_to_a_monitor(site):
    with monitor(site) as wait_for:
        results = [site.tasks.double.delay(n, "go") for n in (1, -2, 3, 4)]
        for result in results:
            wait_for(result, "STARTED")
        site.wait_for_spans(1, "batch")
        assert {result.state for result in results} == {"STARTED"}
        assert site.tasks.negate.delay(1).get(timeout=30) == -1, "the other slot is free"
        latch().open()
        assert wait_for(results[1], "FAILURE").exception == "KeyError(-2)"
        assert wait_for(results[3], "SUCCESS").result == "8"


def test_calls_of_chains_and_a_chord_share_a_batch(site):
    double, negate = site.tasks.double, site.tasks.negate
    chained = (double.s(1) | negate.s()).delay()
    link = negate.s()
    linked = link.freeze()
    double.apply_async((2,), link=link)
    joined = chord([double.s(3), double.s(4)])(site.tasks.total.s())
    assert get_all([chained, linked, joined]) == [-2, -4, 14]
    assert batches(site) == [[1, 2, 3, 4]]


def test_the_steps_of_a_pipeline_share_batches(site):
    results = site.tasks.pipeline.run(range(8))
    assert [each.value for each in results] == [-2 * n for n in range(8)]
    assert [len(numbers) for numbers in batches(site)] == [4, 4]


@pytest.mark.parametrize("how", ["retry", "raise", "snooze", "in the list"])
def test_a_raised_error_runs_every_call_again_and_one_in_the_list_only_its_own(site, how):
    assert get_all([site.tasks.flaky.delay(n, how) for n in range(4)]) == [0, 1, 2, 3]
    runs = sorted(n for numbers in batches(site) for n in numbers)
    assert runs == ([0, 0, 1, 2, 3] if how == "in the list" else [0, 0, 1, 1, 2, 2, 3, 3])
    site.assert_no_leaks()


def test_a_revoked_call_and_an_expired_one_leave_their_batch(site):
    double = site.tasks.double
    revoked, expired = parked(double.delay(1)), double.apply_async((2,), expires=0.5)
    revoked.revoke()
    assert [final_state(revoked), final_state(expired)] == ["REVOKED", "REVOKED"]
    assert get_all([double.delay(n) for n in (3, 4, 5, 6)]) == [6, 8, 10, 12]
    assert batches(site) == [[3, 4, 5, 6]]


def start_held_batch(site):
    with monitor(site) as wait_for:
        results = [site.tasks.double.delay(n, "go") for n in range(4)]
        wait_for(results[-1], "STARTED")
    site.wait_for_spans(1, "batch")
    return results


def test_terminating_one_call_spares_the_others(site):
    first, *others = start_held_batch(site)
    first.revoke(terminate=True, wait=True, timeout=1)
    site.workers[0].wait_for_log(f"{first.id} runs in a batch")
    latch().open()
    assert get_all(others) == [2, 4, 6]


def test_terminating_every_call_kills_the_batch(site):
    results = start_held_batch(site)
    site.app.control.revoke([each.id for each in results], terminate=True)
    assert {final_state(each) for each in results} == {"REVOKED"}
    site.assert_no_leaks()
    assert not site.spans("batch", completed=True)


def test_only_the_call_that_kills_its_process_fails(site):
    poison, *others = [site.tasks.poisonous.delay(n) for n in range(4)]
    assert get_all(others) == [1, 2, 3]
    with pytest.raises(TooManyDeliveries):
        poison.get(timeout=60)
    site.assert_no_leaks()


def test_a_time_limit_fails_only_the_calls_that_have_no_result_yet(site):
    results = [site.tasks.stuck_in_a_handler.delay(n) for n in range(4)]
    with pytest.raises(TimeLimitExceeded):
        results[3].get(timeout=30)
    site.assert_no_leaks()
    assert [each.state for each in results] == ["SUCCESS", "SUCCESS", "FAILURE", "FAILURE"]


@pytest.mark.parametrize("pool", ["threads", "gevent", "solo", "asyncio"])
def test_batches_run_on_every_pool(make_site, pool):
    site = make_site("batching")
    start_worker(site, pool=pool, env={"NO_COROUTINES": "1"} if pool == "gevent" else None)
    assert_each_call_ends_by_itself(site, site.tasks.double)
    if pool != "gevent":
        assert_each_call_ends_by_itself(site, site.tasks.double_async)
    assert not [line for line in site.workers[0].problems() if "KeyError" not in line]


@pytest.mark.parametrize(
    ("count", "most_requests"), [(640, 13), pytest.param(10_000, 170, marks=pytest.mark.slow)]
)
def test_texts_sent_one_at_a_time_fill_their_requests_within_both_budgets(
    make_site, monkeypatch, count, most_requests
):
    # Short texts come first and meet the budget of requests. The long ones meet that of tokens.
    requests, tokens = (3, 2000) if count < 1000 else (6, 4000)
    monkeypatch.setenv("REQUESTS", str(requests))
    monkeypatch.setenv("TOKENS", str(tokens))
    site = make_site("batching")
    site.start_workers(2)
    texts = [f"{n}".ljust(8 if n < count / 2 else 60) for n in range(count)]
    for text in texts:
        site.tasks.embed.delay(text)
    wait_until(lambda: sum(map(len, site.spans("batch").order("texts"))) >= count, 100)
    spans = site.spans("batch")
    assert sorted(text for span in spans for text in span.texts) == sorted(texts)
    assert len(spans) <= most_requests
    assert max(len(span.texts) for span in spans) == 64
    # A task logs its span a moment after the store lets it start, so the window is a bit short.
    windows = [[it for it in spans if 0 <= it.start - first.start < 0.7] for first in spans]
    assert max(map(len, windows)) <= requests
    assert max(sum(span.tokens for span in window) for window in windows) <= tokens
