"""What a release left in the store, or put on a message, is finished by today's code."""

import json
import subprocess

import pytest
from celery.exceptions import TaskRevokedError

import celery_antflow
from celery_antflow import control
from celery_antflow.apps import store_for
from tests.harness import get_all, latch, wait_until
from tests.harness.release import RELEASES, assert_running_release, install_release, use_release
from tests.workers.upgrade import clients

ITEMS = ["a", "b", "bad", "c", "d", "e"]
FIRST_RELEASE = RELEASES[0]


@pytest.fixture(params=RELEASES)
def commit(request):
    return request.param


@pytest.fixture
def site(make_site, commit):
    site = make_site("upgrade")
    use_release(site, commit)
    return site


def old_states(site):
    """Return the state of each call that the release has stored, by task id."""
    store = store_for(site.app)
    stored = store.client.hvals(store.key("calls").replace(":2:", ":1:"))
    return {call.get("task_id"): call["state"] for call in map(json.loads, stored)}


def fill_the_store(site, commit):
    """Have the release leave calls in every state, and runs half done. Return its worker too."""
    limits = "mutex:deploy-prod", "mutex:deploy-staging", "semaphore:db", "mutex:fair"
    site.call(clients.pause, *limits, released=True)
    worker = site.start_worker(pool="threads", concurrency=4, released=True)
    ids = site.call(clients.send_calls_to_park, released=True)
    site.call(clients.submit_run, "half-done", ITEMS, released=True)
    if commit != FIRST_RELEASE:
        ids |= site.call(clients.send_merged_and_fair_calls, released=True)
        site.wait_for_spans(2, "read", finished=True)
    ids["running"] = site.call(clients.send_deploy, "running", "deployed", released=True)
    site.wait_for_spans(1, "deploy-live")
    wait_until(lambda: {*ids.values()} - {*old_states(site)} == {ids["chord"]})
    # Three items are being watched, and the fourth has no place to go to.
    site.wait_for_spans(4, "upload", finished=True)
    site.wait_for_spans(1, "watch", finished=True)
    return worker, {label: site.app.AsyncResult(task_id) for label, task_id in ids.items()}


def check_merged_and_fair_calls(site, values):
    assert (values["unique"], values["debounced"]) == ("repo", "final")
    assert len(site.spans("sync")) == len(site.spans("render")) == 1
    assert "".join(site.spans("fair").order("label")) == "ababaa"
    run = site.tasks.documents.attach("in-parts")
    assert [item.value for item in run.results(timeout=30)] == ["ABCD", "EF"]


def check_run(site):
    run = site.tasks.pipeline.attach("half-done")
    assert [item.value for item in run.results(timeout=30)] == ["A", "B", None, "C", "D", "E"]
    site.wait_for_spans(1, "completed")
    latch("mended").open()
    assert run.retry_failed() == 1
    assert [item.value for item in run.results(timeout=30)] == [item.upper() for item in ITEMS]
    assert site.spans("upload").order("label") == ITEMS
    assert site.spans("upload").order("code") == ["old"] * 4 + ["new"] * 2
    site.wait_for_spans(2, "completed", finished=True)


def test_a_rolling_deploy_loses_nothing_and_passes_no_limit(site, commit):
    old, results = fill_the_store(site, commit)

    new = site.start_worker(concurrency=3, queues=["celery", "new"])
    wait_until(lambda: "waits for the older workers" in new.log)
    assert get_all([site.tasks.plain.apply_async(["plain", "plain"], queue="new")]) == ["plain"]
    results["meanwhile"] = site.tasks.deploy.delay("meanwhile", env="live")
    old.stop(wait=False)
    latch("deployed").open()
    assert old.wait() == 0
    # An old sender takes the migrated store for an absent one, and the broker has its call.
    get_all([results["meanwhile"]])
    late_id = site.call(clients.send_deploy, "old sender", released=True)
    results["old sender"] = site.app.AsyncResult(late_id)

    urgent = celery_antflow.status(results["urgent"].id)
    assert (urgent.limit, urgent.position) == ("mutex:deploy-prod", 1)
    assert celery_antflow.status(results["snoozed"].id).holds == ("mutex:watch",)
    assert celery_antflow.status(results["behind the snooze"].id).limit == "mutex:watch"
    if commit != FIRST_RELEASE:
        assert site.tasks.sync.delay("repo").id == results["unique"].id
    assert control.cancel(results["revoked"].id) == "dropped"
    newest = site.tasks.deploy_latest.apply_async(["newest"], priority=9)
    for label in ("revoked", "stale"):
        with pytest.raises(TaskRevokedError):
            get_all([results.pop(label)])
    latch("jobs").open()
    for limit in ("mutex:deploy-prod", "mutex:deploy-staging", "semaphore:db", "mutex:fair"):
        control.resume(limit)

    values = dict(zip(results, get_all(results.values()), strict=True))
    assert get_all([newest]) == ["newest"]
    deploys, live = site.spans("deploy-prod"), site.spans("deploy-live")
    assert deploys.order("label")[:3] == ["urgent", "per call", "middle"]
    assert deploys.order("label")[3:] == ["low", "timed", "before pickled", "newest"]
    assert live.order("label") == ["running", "meanwhile", "old sender"]
    assert live.order("token") == sorted(live.order("token"))
    assert deploys.peak() == live.peak() == site.spans("watch").peak() == 1
    assert site.spans("deploy-staging").order("label") == ["ready 1", "ready 2"]
    assert values["chord"] == [f"export {n}" for n in range(4)]
    assert values["snoozed"] == len(site.spans("watch", label="snoozed")) - 1
    [pickled] = site.wait_for_spans(1, "pickled", finished=True)
    assert pickled.token is not None
    check_run(site)
    if commit != FIRST_RELEASE:
        check_merged_and_fair_calls(site, values)
    site.assert_no_leaks()


def test_another_worker_finishes_a_migration_whose_worker_was_killed(make_site):
    site, count = make_site("upgrade", antflow_lease=6), 300
    site.call(clients.pause, "mutex:deploy-backlog", released=True)
    old = site.start_worker(pool="threads", released=True)
    site.call(clients.send_backlog, count, released=True)
    wait_until(lambda: len(old_states(site)) == count)
    assert old.stop() == 0
    store = store_for(site.app)
    # Keys of others make the migration's scans take thousands of steps, so that it can be caught.
    store.client.eval("for n = 1, 300000 do redis.call('SET', 'other:' .. n, 1) end", 0)

    doomed = site.start_worker(pool="threads", wait=False)
    wait_until(lambda: store.client.exists(store.key("calls")), interval=0.001)
    doomed.kill()
    assert "migration" in json.loads(store.client.get(store.key("").removesuffix("2:") + "meta"))
    store.client.eval("for n = 1, 300000 do redis.call('DEL', 'other:' .. n) end", 0)
    site.start_worker(pool="threads")
    wait_until(lambda: not store.client.keys("*:1:*"))
    wait_until(lambda: b"migration" not in store.client.get(store.key("")[:-2] + "meta"))
    control.resume("mutex:deploy-backlog")

    site.wait_for_spans(count, "deploy-backlog", finished=True, timeout=90)
    assert site.spans("deploy-backlog").order("label") == list(range(count))
    assert site.spans("deploy-backlog").peak() == 1
    site.assert_no_leaks()


def test_what_a_release_has_spent_of_a_rate_stays_spent(site):
    assert site.call(clients.spend, "daily", 7, released=True) == 7
    assert clients.spend("daily", 7) == 3


def test_limits_and_errors_that_a_release_has_pickled_open(site):
    pickled = site.call(clients.pickle_values, released=True)
    in_use = site.call(clients.use_pickled_values, pickled)
    assert {"semaphore:db", "semaphore:tenant[acme]"} <= set(in_use)


def test_a_clone_without_the_released_commit_is_told_how_to_get_it(tmp_path):
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    with pytest.raises(RuntimeError, match=r"commit 21fe3cd.*git fetch --unshallow"):
        install_release(tmp_path / "release", repository=tmp_path)


def test_a_process_on_the_checkout_does_not_pass_for_the_release(tmp_path):
    with pytest.raises(AssertionError, match="should run the release"):
        assert_running_release(tmp_path)
