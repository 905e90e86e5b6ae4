"""What the release left in the store, or put on a message, is finished by today's code."""

import subprocess

import pytest
from celery.exceptions import TaskRevokedError

import celery_antflow
from celery_antflow import control
from tests.harness import get_all, latch, wait_until
from tests.harness.release import assert_running_release, install_release
from tests.workers.upgrade import clients

ITEMS = ["a", "b", "bad", "c", "d", "e"]


def park_on_the_release(site):
    """Leave calls in every state, and a run half done, with no worker. Return their results."""
    limits = "mutex:deploy-prod", "mutex:deploy-staging", "semaphore:db"
    site.call(clients.pause, *limits, released=True)
    worker = site.start_worker(pool="threads", concurrency=4, released=True)
    ids = site.call(clients.send_calls_to_park, released=True)
    site.call(clients.submit_run, "half-done", ITEMS, released=True)

    parked = [task_id for label, task_id in ids.items() if label != "chord"]
    wait_until(lambda: all(map(celery_antflow.status, parked)))
    wait_until(lambda: len(control.list(limit="semaphore:db")) == 2)
    wait_until(lambda: len(control.list(state="snoozed")) == 4)
    # Three items are being watched, and the fourth has no place to go to.
    site.wait_for_spans(4, "upload", finished=True)
    assert worker.stop() == 0
    # This is the release's Lua at work once more: it makes the first call of the line ready.
    site.call(clients.resume, "mutex:deploy-staging", released=True)
    assert set(site.spans().order("code")) == {"old"}
    return {label: site.app.AsyncResult(task_id) for label, task_id in ids.items()}


def test_calls_and_a_run_that_the_release_parked_are_finished(make_site):
    site = make_site("upgrade")
    results = park_on_the_release(site)
    status = {label: celery_antflow.status(result.id) for label, result in results.items()}
    assert (status["urgent"].limit, status["urgent"].position) == ("mutex:deploy-prod", 1)
    assert (status["ready 1"].limit, status["ready 1"].holds) == (None, ("mutex:deploy-staging",))
    assert status["snoozed"].holds == ("mutex:watch",)
    assert status["behind the snooze"].limit == "mutex:watch"

    latch("jobs").open()
    worker = site.start_worker(concurrency=3)
    assert control.cancel(results["revoked"].id) == "dropped"
    newest = site.tasks.deploy_latest.apply_async(["newest"], priority=9)
    for label in ("revoked", "stale"):
        with pytest.raises(TaskRevokedError):
            get_all([results.pop(label)])
    control.resume("mutex:deploy-prod")
    control.resume("semaphore:db")

    values = dict(zip(results, get_all(results.values()), strict=True))
    assert get_all([newest]) == ["newest"]
    deploys = site.spans("deploy-prod")
    assert deploys.order("label")[:3] == ["urgent", "per call", "middle"]
    assert deploys.order("label")[3:] == ["low", "timed", "before pickled", "newest"]
    assert deploys.peak() == 1
    assert site.spans("deploy-staging").order("label") == ["ready 1", "ready 2"]
    assert values["chord"] == [f"export {n}" for n in range(4)]
    assert values["snoozed"] == len(site.spans("watch", code="old"))
    assert site.spans("watch", code="new").order("label") == ["snoozed", "behind the snooze"]
    [pickled] = site.wait_for_spans(1, "pickled", finished=True)
    assert pickled.token is not None

    run = site.tasks.pipeline.attach("half-done")
    assert [item.value for item in run.results(timeout=30)] == ["A", "B", None, "C", "D", "E"]
    site.wait_for_spans(1, "completed")
    latch("mended").open()
    assert run.retry_failed() == 1
    assert [item.value for item in run.results(timeout=30)] == [item.upper() for item in ITEMS]
    assert site.spans("upload").order("label") == ITEMS
    assert site.spans("upload").order("code") == ["old"] * 4 + ["new"] * 2
    site.wait_for_spans(2, "completed", finished=True)
    assert [line for line in worker.problems() if "bad item" not in line] == []
    site.assert_no_leaks()


@pytest.mark.parametrize("written_by", ["old", "new"])
def test_limits_and_errors_pickled_by_either_code_open_on_the_other(make_site, written_by):
    site = make_site("upgrade")
    pickled = site.call(clients.pickle_values, released=written_by == "old")

    in_use = site.call(clients.use_pickled_values, pickled, released=written_by == "new")

    assert {"semaphore:db", "semaphore:tenant[acme]"} <= set(in_use)


def test_a_clone_without_the_released_commit_is_told_how_to_get_it(tmp_path):
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    with pytest.raises(RuntimeError, match=r"commit 6a4ef64.*git fetch --unshallow"):
        install_release(tmp_path / "release", repository=tmp_path)


def test_a_process_on_the_checkout_does_not_pass_for_the_release(tmp_path):
    with pytest.raises(AssertionError, match="should run the release"):
        assert_running_release(tmp_path)
