"""A task is limited on real workers however it is called."""

import os
import signal
import time
import uuid
from datetime import datetime, timezone
from decimal import Decimal

import pytest
from celery import chord, group
from celery.app.routes import MapRoute, Router

from celery_antflow import ConfigurationError, mutex, status
from tests.harness import Process, Site, get_all, latch, stays, wait_until


@pytest.fixture(scope="module")
def site():
    with Site("calling") as site:
        site.start_workers(2, concurrency=3)
        yield site


@pytest.fixture(autouse=True)
def _nothing_is_left(site):
    yield
    latch().open()
    site.assert_no_leaks()


def wait_for_status(result, text):
    wait_until(lambda: (found := status(result.id)) and text in found.message)


def test_a_plain_task_takes_the_limits_of_its_call_from_any_sender(site):
    plain, limits = site.tasks.plain, {"mutex": "{m}", "semaphore": site.tasks.db}
    results = [
        plain.apply_async(["apply_async"], **limits),
        site.app.send_task("plain", ["send_task"], **limits),
        plain.s("signature").set(**limits).delay(),
    ]
    site.wait_for_spans(1, "plain")
    wait_until(
        lambda: sum("mutex {m}" in getattr(status(r.id), "message", "") for r in results) == 2
    )
    latch().open()
    assert get_all(results) == [["mutex:{m}", "semaphore:db"]] * 3
    assert site.spans("plain").peak() == 1


def test_each_link_of_a_canvas_has_its_own_limits_and_no_others(site):
    plain, db = site.tasks.plain, site.tasks.db
    latch().open()
    header = [plain.s("a").set(mutex="a"), plain.s("b")]
    canvas = (
        plain.s("first").set(mutex="first")
        | plain.s("second")
        | chord(header, plain.s("body").set(semaphore=db))
        | plain.s("last").set(mutex="last", semaphore=db.cost(2))
    )
    canvas.delay().get(timeout=30)
    assert {span.label: span.held for span in site.spans("plain")} == {
        "first": ["mutex:first"],
        "second": [],
        "a": ["mutex:a"],
        "b": [],
        "body": ["semaphore:db"],
        "last": ["mutex:last", "semaphore:db"],
    }


def test_a_routes_limits_add_to_the_calls_own(site):
    router = Router([MapRoute({"plain": {"mutex": "routed"}})], site.app.amqp.queues, app=site.app)
    latch().open()
    result = site.app.send_task("plain", ["routed"], router=router, semaphore=site.tasks.db)
    assert result.get(timeout=30) == ["mutex:routed", "semaphore:db"]


def test_beat_sends_an_entrys_limits(site, tmp_path):
    command = site.celery_command("beat", "--schedule", str(tmp_path / "schedule"))
    with Process(command, tmp_path / "log", env={**site.env(), "BEAT": "1"}, cwd=tmp_path):
        site.wait_for_spans(1, "plain")
        stays(lambda: len(site.spans("plain")) == 1, 0.5)
    latch().open()
    site.wait_for_spans(2, "plain", finished=True)
    site.assert_no_leaks()
    assert site.spans("plain").peak() == 1
    assert site.spans("plain")[1].held == ["mutex:m", "semaphore:db"]


def test_an_annotation_limits_someone_elses_task(site):
    first = site.tasks.theirs.delay()
    site.wait_for_spans(1, "theirs")
    second = site.tasks.theirs.delay()
    wait_for_status(second, "Waiting for concurrency slot (limit: 1)")
    latch().open()
    get_all([first, second])
    assert site.spans("theirs").peak() == 1


@pytest.mark.parametrize(
    "target", [42, uuid.UUID(int=7), Decimal("1.50"), datetime(2030, 1, 2, tzinfo=timezone.utc)]
)
def test_workers_and_direct_calls_agree_on_a_key(site, target, elsewhere):
    deploy = site.tasks.deploy
    direct = elsewhere(deploy, target)
    site.wait_for_spans(1, "deploy")
    results = [deploy.delay(target), deploy.delay(target, "prod"), deploy.delay(target=target)]
    for result in results:
        wait_for_status(result, "Waiting for mutex deploy-")
    latch().open()
    get_all(results)
    direct.result(30)
    assert site.spans("deploy").peak() == 1
    assert len({tuple(span.held) for span in site.spans("deploy")}) == 1


def test_a_call_whose_key_fails_fails_alone(site):
    with pytest.raises(KeyError, match="id"):
        site.tasks.ship.delay({}).get(timeout=30)
    with pytest.raises(ConfigurationError, match="the bound is 1,024"):
        site.tasks.ship.delay({"id": "x" * 2000}).get(timeout=30)
    assert site.tasks.ship.delay({"id": 7}).get(timeout=30) == ["mutex:7"]


def test_nested_calls_on_one_mutex_do_not_wait_for_themselves(site):
    assert site.tasks.nested.delay(2).get(timeout=30) == [2, 1, "apply"]
    assert site.tasks.plain_and_nested.apply_async(mutex="m").get(timeout=30) == [1, "apply"]


def test_a_direct_call_in_a_task_waits_for_others(site):
    with mutex("m"):
        result = site.tasks.plain_and_nested.delay()
        stays(lambda: not site.spans("nested"), 0.5)
    assert result.get(timeout=30) == [1, "apply"]


@pytest.mark.parametrize("name", ["retrying", "autoretrying"])
def test_a_retry_takes_its_limits_anew_and_does_not_wait_for_itself(site, name):
    getattr(site.tasks, name).apply_async(semaphore=site.tasks.db).get(timeout=30)
    tries = site.spans("try")
    assert tries.order("held") == [["mutex:m", "semaphore:db"]] * 3
    assert tries[0].token < tries[1].token < tries[2].token
    if name == "retrying":
        assert tries.order("headers") == [None, {"try": 1}, {"try": 2}]


def test_children_and_replacements_inherit_no_limits(site):
    latch().open()
    assert site.tasks.parent.apply_async(mutex="m").get(timeout=30) == []
    assert site.wait_for_spans(2, "plain").order("held") == [[], []]


def test_a_running_call_takes_a_mutex_from_a_waiter_for_its_own_slot(site):
    task = site.tasks.one_at_a_time
    running = task.delay(None, inner="m")
    site.wait_for_spans(1, "one")
    waiter = task.delay("m", inner=None)
    wait_for_status(waiter, "Waiting for concurrency slot")
    latch().open()
    get_all([running, waiter])
    assert site.spans().order() == ["one", "inner", "one"]
    assert site.spans("one").peak() == 1


def test_a_snooze_keeps_the_mutex_and_costs_no_retry(site):
    first = site.tasks.snoozer.delay(2, 0.4)
    wait_until(lambda: getattr(status(first.id), "state", None) == "snoozed")
    second = site.tasks.snoozer.delay(0, 0)
    assert get_all([first, second]) == [2, 0]
    runs = site.spans("snoozer")
    assert runs.order("task_id") == [first.id] * 3 + [second.id]
    assert runs.order("retries") == [0] * 4
    assert runs[0].token <= runs[2].token < runs[3].token
    assert runs[2].start - runs[0].start >= 0.8


def test_a_plain_task_can_snooze(site):
    assert site.tasks.plain_snoozer.delay().get(timeout=30) == 2


def test_a_snooze_is_charged_to_the_throttle_again(site):
    began = time.monotonic()
    site.tasks.throttled_snoozer.delay().get(timeout=30)
    starts = site.spans("throttled").order("start")
    assert [start - began >= n / 4 for n, start in enumerate(starts)] == [True] * 5


def test_a_killed_processes_block_gives_its_permit_back(site):
    doomed = site.tasks.holding_block.delay("doomed")
    (holder,) = site.wait_for_spans(1, "block")
    latch("next").open()
    following = site.tasks.holding_block.delay("next")
    stays(lambda: len(site.spans("block")) == 1, 0.3)
    os.kill(holder.pid, signal.SIGKILL)
    # Well within the lease of 30 s.
    following.get(timeout=20)
    assert "WorkerLostError" in repr(doomed.get(timeout=30, propagate=False))


@pytest.mark.parametrize("name", ["in_context", "in_context_async"])
def test_a_base_class_wraps_the_call_once(site, name):
    result = getattr(site.tasks, name).delay()
    assert result.get(timeout=30) == [result.id, ["mutex:m"]]
    assert len(site.spans("context")) == 1


@pytest.mark.parametrize("name", ["fail", "overrun"])
def test_an_errback_takes_its_limits_and_does_not_stop_the_worker(site, name):
    """After a hard time limit, Celery calls it in the worker's main thread."""
    result = getattr(site.tasks, name).apply_async(link_error=site.tasks.clean_up.s())
    assert site.wait_for_spans(1, "cleaned", failed=result.id)[0].held == ["mutex:m"]


def test_a_nested_call_shares_its_callers_place_on_the_worker(site):
    assert site.tasks.render.delay(2).get(timeout=30) == [0, 0, 0]
    assert site.tasks.render(1) == [0, 0]


def test_a_limit_given_to_a_plain_task_is_warned_of(site):
    assert "stray sets mutex as a plain Celery option" in site.workers[0].log


def test_limits_on_a_whole_canvas_go_where_celery_sends_its_options(site):
    plain = site.tasks.plain
    latch().open()
    canvases = [
        plain.s("chain 1") | plain.s("chain 2"),
        group(plain.s("group 1"), plain.s("group 2")),
        chord([plain.s("header 1"), plain.s("header 2")], plain.s("body")),
    ]
    for canvas in canvases:
        canvas.apply_async(semaphore=site.tasks.db).get(timeout=30)
    limited = {span.label for span in site.spans("plain") if span.held}
    assert limited == {"chain 1", "group 1", "group 2", "header 1", "header 2", "body"}


def test_the_old_message_protocol_carries_limits_too(make_site):
    site = make_site("calling", task_protocol=1)
    site.start_worker(pool="solo")
    latch().open()
    assert site.tasks.plain.apply_async(["v1"], mutex="m").get(timeout=30) == ["mutex:m"]
