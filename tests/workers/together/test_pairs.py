"""Features that are each tested alone elsewhere, here two or three at a time."""

import asyncio
import time

import pytest
from celery import chord
from celery.exceptions import SoftTimeLimitExceeded, TaskRevokedError

from celery_antflow import ConfigurationError, Pipeline, Stage, aget, control
from tests.harness import get_all, latch, stays, wait_until
from tests.workers.gate.helpers import final_state


def kept(result):
    """Wait until the store has the call among its failed ones."""
    wait_until(lambda: control.list(state="failed", search=result.id))
    return result


def send_again(site, result):
    assert control.retry_failed(kept(result).id) == 1
    return site.app.AsyncResult(result.id)


def stored_value(result):
    """Ask the backend, since this process may still hold the announcement of an old failure."""
    wait_until(result.ready)
    return result.result


def test_a_failed_ordered_call_goes_again_behind_those_that_wait(site, key):
    task = site.tasks.ordered
    failed = kept(task.delay(key, 0, attempts=2, mended="mended"))
    later = [task.delay(key, 1, wait_for="go"), task.delay(key, 2)]
    latch("mended").open()
    again = send_again(site, failed)
    latch().open()
    assert (get_all(later), stored_value(again)) == ([1, 2], 0)
    assert site.spans("work").order("value") == [0, 0, 1, 2, 0, 0]
    site.assert_no_leaks()


def test_failed_calls_of_a_batch_go_again_with_their_chains(site):
    double = site.tasks.double
    chained = (double.s(1, "mended") | double.s()).delay()
    assert double.delay(2).get(timeout=30) == 4
    kept(chained.parent)
    latch("mended").open()
    send_again(site, chained.parent)
    assert stored_value(site.app.AsyncResult(chained.id)) == 4
    site.assert_no_leaks()


@pytest.mark.parametrize("name", ["unique", "remembered", "ordered_once"])
def test_a_failed_unique_call_that_goes_again_stands_for_its_key(site, key, name):
    task = getattr(site.tasks, name)
    latch().open()
    failed = kept(task.delay(key, 1, wait_for="go", mended="mended"))
    latch().close()
    latch("mended").open()
    again = send_again(site, failed)
    assert task.delay(key, 1).id == failed.id
    latch().open()
    assert stored_value(again) == 1
    site.assert_no_leaks()
    assert (task.delay(key, 1).id == failed.id) == (name != "unique")
    site.assert_no_leaks()


@pytest.mark.parametrize("name", ["remembered", "ordered_once"])
@pytest.mark.parametrize("mended", [None, "never"])
def test_a_period_goes_by_the_last_attempt(site, key, name, mended):
    task = getattr(site.tasks, name)
    first = task.delay(key, attempts=3, mended=mended, pause=0.3)
    site.wait_for_spans(2, "work")
    assert task.delay(key).id == first.id
    assert final_state(first) == ("FAILURE" if mended else "SUCCESS")
    repeat = task.delay(key)
    assert (repeat.id == first.id) == (not mended)
    assert repeat.get(timeout=30) == 0
    site.assert_no_leaks()


@pytest.mark.parametrize("name", ["remembered", "ordered_once"])
def test_revoking_a_retry_frees_its_remembered_key(site, key, name):
    task = getattr(site.tasks, name)
    first = task.delay(key, attempts=2, pause=100)
    wait_until(lambda: first.state == "RETRY")
    first.revoke()
    assert task.delay(key).get(timeout=30) == 0
    site.assert_no_leaks()


@pytest.mark.parametrize("name", ["replacing", "replacing_late"])
@pytest.mark.parametrize("old_is", ["running", "running its retry", "waiting to retry"])
def test_a_replaced_call_never_comes_back(site, key, name, old_is):
    task = getattr(site.tasks, name)
    if old_is == "running":
        old = task.delay(key, 1, wait_for="go")
        site.wait_for_spans(1, "work")
    else:
        latch().open()
        old = task.delay(key, 1, 2, "go", pause=100 if old_is == "waiting to retry" else 1)
        wait_until(lambda: old.state == "RETRY")
        latch().close()
        if old_is == "running its retry":
            site.wait_for_spans(2, "work")
    assert task.delay(key, 2).get(timeout=30) == 2
    assert final_state(old) == "REVOKED"
    site.assert_no_leaks()
    assert site.spans("work").order("value")[-2:] == [1, 2]
    assert not control.list(state="failed", search=old.id)


@pytest.mark.parametrize("name", ["latest", "replacing", "replacing_late"])
def test_the_last_of_a_burst_of_retrying_calls_wins(site, key, name):
    task = getattr(site.tasks, name)
    results = []
    for value in range(40):
        results.append(task.delay(key, value, attempts=3))
        time.sleep(0.003 * (value % 10))  # So that sends meet calls at every step of their lives.
    assert results[-1].get(timeout=30) == 39
    site.assert_no_leaks()
    assert {final_state(each) for each in results} <= {"SUCCESS", "REVOKED"}
    ran = site.spans("work").order("value")
    assert ran == sorted(ran)


def test_a_batched_coroutine_retries_in_a_chord(site):
    header = [site.tasks.retrying.s(n) for n in range(5)]
    assert chord(header)(site.tasks.total.s()).get(timeout=30) == 10
    site.assert_no_leaks()


def test_tenants_take_turns_batch_by_batch(site):
    task = site.tasks.shared
    results = task.delay_many([("big", "go")] * 40)
    site.wait_for_spans(1, "batch")
    results += task.delay_many([("small",)] * 4)
    latch().open()
    assert get_all(results) == ["big"] * 40 + ["small"] * 4
    batches = site.spans("batch").order("tenants")
    assert batches.index(["small"] * 4) <= 2
    assert batches.count(["big"] * 4) == 10
    site.assert_no_leaks()


def test_coroutines_send_and_await_batched_and_unique_calls(site, key):
    async def ask(task, *args, **kwargs):
        return await aget(await task.adelay(*args, **kwargs), timeout=30)

    async def main():
        doubled = await asyncio.gather(
            *(ask(site.tasks.double, n, "never" if n == 3 else None) for n in range(20)),
            return_exceptions=True,
        )
        joined = await asyncio.gather(*(ask(site.tasks.remembered, key, 7, 2) for _ in range(20)))
        return doubled, [*joined, await ask(site.tasks.remembered, key, 8)]

    doubled, joined = asyncio.run(main())
    assert list(map(repr, doubled)) == ["KeyError(3)" if n == 3 else f"{2 * n}" for n in range(20)]
    assert joined == [7] * 21
    assert site.spans("work").order("attempt") == [1, 2]


def document(name, version, parts, **fields):
    return {"id": name, "tenant": name[0], "version": version, "parts": parts, **fields}


def test_a_join_gets_the_error_of_one_part_of_a_batch(site):
    documents = [document(name, 1, 5, bad=2) for name in ("a1", "a2", "b1")]
    results = site.tasks.ingestion("wait").submit(documents).results(timeout=30)
    assert [each.value for each in results] == [[0, 1, "KeyError('bad')", 3, 4]] * 3
    assert max(map(len, site.spans("batch").order("parts"))) == 4
    site.assert_no_leaks()


@pytest.mark.parametrize("on_conflict", ["wait", "latest", "replace"])
def test_a_new_version_spares_other_documents_in_the_old_ones_batch(site, on_conflict):
    pipeline = site.tasks.ingestion(on_conflict)
    first = pipeline.submit([document(name, 1, 2, wait_for="go") for name in ("a1", "a2")])
    wait_until(lambda: sum(map(len, site.spans("batch").order("parts"))) == 4)
    second = pipeline.submit([document("a1", 2, 3)])
    stays(lambda: not site.spans("save"), 0.5)
    latch().open()
    assert second.results(timeout=30)[0].value == [0, 1, 2]
    old, other = first.results(timeout=30)
    assert other.value == [0, 1]
    assert isinstance(old.error, TaskRevokedError) == (on_conflict == "replace")
    assert site.spans("save", id="a1").order("version")[-1] == 2
    site.assert_no_leaks()


def test_replace_kills_a_batch_that_has_only_the_old_versions_parts(site):
    pipeline = site.tasks.ingestion("replace")
    first = pipeline.submit([document("a1", 1, 30, wait_for="never")])
    site.wait_for_spans(2, "batch")
    assert pipeline.submit([document("a1", 2, 3)]).results(timeout=30)[0].value == [0, 1, 2]
    assert isinstance(first.results(timeout=30)[0].error, TaskRevokedError)
    site.assert_no_leaks()


def test_two_dead_endpoints_leave_both_permits_to_the_others(site, key):
    task = site.tasks.ordered_narrowly
    dead = [task.delay(key + name, n, 10**6, pause=0.05) for name in "ab" for n in range(3)]
    for name in "ab":
        site.wait_for_spans(2, "work", key=key + name)
    assert get_all([task.delay(f"{key}{n % 3}", n) for n in range(30)]) == list(range(30))
    assert {span.value for name in "ab" for span in site.spans("work", key=key + name)} == {0}
    assert site.spans("work").finished().peak() <= 2
    site.app.control.revoke([each.id for each in reversed(dead)])
    site.assert_no_leaks()


def test_a_soft_time_limit_fails_each_call_of_a_batched_coroutine(site):
    for result in [site.tasks.slow_async.delay(n) for n in range(2)]:
        with pytest.raises(SoftTimeLimitExceeded):
            result.get(timeout=30)


@pytest.mark.parametrize("how", ["retries", "fails"])
def test_an_ordered_task_keeps_its_order_as_a_stage(site, key, how):
    stage = Stage("s", 4, [site.tasks.ordered_step], task_attempts=2, task_wait_seconds=0.3)
    items = [{"key": key, "value": n, how: n == 0} for n in range(4)]
    assert all(each.is_success for each in Pipeline([stage]).submit(items).results(timeout=30))
    assert site.spans("work").order("value") == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("newer_comes", ["before the retry", "after it"])
def test_a_superseded_retry_ends_though_its_first_attempt_is_slow_to(site, key, newer_comes):
    task = site.tasks.slow_to_end
    old = task.delay(key, retries=True)
    site.wait_for_spans(1, "work")
    if newer_comes == "before the retry":
        task.delay(key)
    latch("retry").open()
    site.wait_for_spans(1, "sent")
    newest = task.delay(key)
    stays(lambda: not newest.ready(), 0.5)
    latch("end").open()
    newest.get(timeout=30)
    site.assert_no_leaks()
    assert old.state == "REVOKED"


def test_a_crash_under_acks_late_fails_only_its_cause(site):
    results = site.tasks.poisonous.delay_many([n] for n in range(4))
    assert [final_state(each) for each in results] == ["FAILURE", "SUCCESS", "SUCCESS", "SUCCESS"]
    site.assert_no_leaks()


@pytest.mark.parametrize("name", ["latest", "replacing"])
def test_a_failed_call_that_goes_again_never_overwrites_a_newer_one(site, key, name):
    task = getattr(site.tasks, name)
    failed = kept(task.delay(key, 1, mended="mended"))
    newer = task.delay(key, 2, wait_for="go")
    site.wait_for_spans(1, "work", value=2)
    latch("mended").open()
    control.retry_failed(failed.id)
    stays(lambda: not newer.ready(), 1)
    latch().open()
    site.assert_no_leaks()
    assert (final_state(newer), site.spans("work").order("value")) == ("SUCCESS", [1, 2])


def test_an_ordered_send_that_waits_for_the_store_holds_up_no_other(make_site, make_redis):
    store = make_redis()
    site = make_site("together", antflow_store_url=store.url)
    site.tasks.ordered.delay("k")
    store.freeze()

    async def main():
        ordered = asyncio.ensure_future(site.tasks.ordered.adelay("k"))
        await asyncio.sleep(0)
        await site.tasks.total.adelay([1])
        assert not ordered.done()
        store.thaw()
        await ordered

    asyncio.run(main())


def test_a_result_lasts_as_long_as_its_key_is_remembered(make_site):
    site = make_site("together", result_expires=30)
    site.start_worker()
    result = site.tasks.remembered.delay("k", 1)
    assert result.get(timeout=30) == 1
    wait_until(lambda: site.redis.client.ttl(f"celery-task-meta-{result.id}") > 30)


def test_an_ordered_call_is_not_sent_again_without_its_code(site, key):
    failed = kept(site.tasks.ordered.delay(key, 0, mended="mended"))
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(site.app.tasks, site.tasks.ordered.name)
        with pytest.raises(ConfigurationError, match="-A"):
            control.retry_failed(failed.id)
    latch("mended").open()
    assert stored_value(send_again(site, failed)) == 0
