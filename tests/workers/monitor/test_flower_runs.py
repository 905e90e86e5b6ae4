"""Retrying failed calls and a run's failed items, from Flower and from the command line."""

import pytest
from celery import Celery

from celery_antflow import apps, control, status
from tests.harness import Site, latch, wait_until
from tests.workers.monitor.commands import run_in_process
from tests.workers.monitor.flowers import CONSOLE, limit_path, run_flower
from tests.workers.monitor.results import value_after_resending


@pytest.fixture(scope="module")
def site():
    with Site("monitored") as site:
        site.start_worker(pool="threads")
        yield site


@pytest.fixture(scope="module")
def flower(site):
    with run_flower(site, config=CONSOLE) as flower:
        yield flower


def test_a_run_shows_its_failures_and_retries_them(site, flower):
    run = site.tasks.books.submit([1, 3, *[2] * 50], run_id="shelf/1")
    run.results(timeout=60)
    page = flower.page("/runs").follow("shelf/1")
    assert "1 of 52 succeeded, 51 failed; done" in page.text
    assert page.rows("runs")[2] == "read counts parts 0 0 0 52 failed here"
    assert (
        page.rows("failures")[0] == "1 3 read 2 parts failed. Part 2: ValueError('<b>page 1</b>')"
    )
    assert [row.split()[0] for row in page.follow("Next").rows("failures")] == ["51"]

    assert page.markup.partition("antflow-failures")[2].count('href="/task/') == 50

    latch("mended").open()
    assert "Retrying 51 failed items of run shelf/1." in page.press("Retry failed").text
    assert all(result.is_success for result in run.results(timeout=60))
    assert "Retry failed" not in flower.page("/runs").text
    assert control.cancel(run.id) == "ended"


def test_failed_calls_show_their_errors_and_are_sent_again(site, flower):
    first, second, third = (site.tasks.deliver.delay("bob@example.com", n) for n in range(3))
    wait_until(lambda: len(control.list(state="failed", search="deliver")) == 3)
    page = flower.page("/calls?q=BOB%40example").follow("Failed")
    assert len(page.rows("calls")) == 3 and "3 failed calls kept." in page.text
    assert "<summary>Failed with ConnectionError(" in page.markup
    assert "<b>" not in page.markup
    own_page = flower.page(f"/task/{first.id}")
    assert "Status FAILURE Arguments ('bob@example.com', 0)" in own_page.text

    latch("mended").open()
    assert f"{first.id} was sent again." in own_page.press("Send again").text
    assert "may have been sent again already" in own_page.press("Send again").text
    question = page.press("Send all of shop.deliver again")
    assert "Sent 2 failed calls of shop.deliver again." in question.press("Send all again").text
    assert [value_after_resending(it) for it in (first, second, third)] == [0, 1, 2]
    assert [it.retries for it in site.spans("deliver", event=2)] == [0, 1, 0]


def test_a_failed_call_runs_under_its_limits_when_sent_without_the_projects_code(site):
    result = site.tasks.deliver.delay("acme", "event")
    wait_until(lambda: control.list(state="failed", search=result.id))
    latch("mended").open()
    control.pause("mutex:endpoint-acme")
    url = site.redis.url
    with Celery(broker=url, backend=url, fixups=[], set_as_current=False) as app:
        assert run_in_process(app, "retry-failed", result.id).exit_code == 0
        apps.forget(app)
    wait_until(lambda: status(result.id).limit == "mutex:endpoint-acme")
    control.resume("mutex:endpoint-acme")
    assert value_after_resending(result) == "event"


def test_a_run_that_is_being_cancelled_offers_no_retry(site, flower):
    run = site.tasks.batches.submit(["refused", "slow"])
    site.wait_for_spans(1, "watch")
    wait_until(lambda: run.stats().failed)
    question = flower.page(f"/runs/{run.id}").press("Cancel run")
    page = question.press("Cancel run")
    assert "being cancelled" in page.text and "<form" not in page.markup.partition("<main")[2]
    latch().open()
    run.results(timeout=60)
    assert "had already ended" in question.press("Cancel run").text


def test_an_item_that_has_split_is_a_holder_with_no_task_to_cancel(site, flower):
    control.pause("stage:books/read")
    latch("mended").open()
    # More parts than the next stage's buffer takes, so the item keeps its place.
    run = site.tasks.books.submit([30])

    def holders():
        page = flower.page(limit_path("stage:books/split"))
        return "Split into" in page.text and page.rows("holders")

    assert wait_until(holders) == [
        "1 An item of a run AGE Split into 30 parts, of which 30 have not ended"
    ]
    assert "Waiting for this stage, which is paused" in flower.page(f"/runs/{run.id}").text
    control.resume("stage:books/read")
    run.results(timeout=60)


def test_the_command_retries_without_the_projects_code(site):
    run = site.tasks.books.submit([2])
    assert not run.results(timeout=60)[0].is_success
    latch("mended").open()
    with Celery(broker=site.redis.url, fixups=[], set_as_current=False) as app:
        assert "Retrying 1 failed item" in run_in_process(app, "retry-failed", run.id).stdout
        unknown = run_in_process(app, "retry-failed", "nope")
        apps.forget(app)
    assert unknown.exit_code == 1 and "no run 'nope'" in unknown.stderr
    assert run.results(timeout=60)[0].value == [0, 1]
