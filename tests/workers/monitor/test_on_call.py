"""The real `celery antflow` against a real worker."""

import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from celery.exceptions import TaskRevokedError

from celery_antflow import control, status
from tests.harness import Site, latch, wait_until
from tests.workers.monitor.commands import run_in_process, start

WAITING = "Waiting for mutex deploy-prod"


@pytest.fixture(scope="module")
def site():
    with Site("monitored") as site:
        site.start_worker(concurrency=3)
        yield site


@pytest.fixture
def run(site):
    return lambda *arguments: run_in_process(site.app, *arguments)


@pytest.fixture
def holder(site):
    result = site.tasks.deploy.delay("0", wait="holder")
    site.wait_for_spans(1, "deploy")
    yield result
    latch("holder").open()
    wait_until(lambda: not control.list())


def test_why_finds_a_stuck_holder_and_cancel_clears_the_line(site, holder):
    waiter = site.tasks.deploy.delay("2")
    wait_until(lambda: status(waiter.id))
    shown = site.run_celery("antflow", "why", waiter.id).stdout
    assert WAITING in shown
    culprit = re.search(r"HOLDER.*\n +(\S+) .* running .* Running on w1@test", shown)[1]
    assert culprit == holder.id

    assert site.run_celery("antflow", "cancel", culprit, "--terminate").returncode == 0
    assert waiter.get(timeout=30) == "deployed 2"
    with pytest.raises(TaskRevokedError):
        holder.get(timeout=30)
    site.assert_no_leaks()


def test_why_shows_a_cycle_between_running_tasks(site, run):
    one, other = site.tasks.transfer.delay("a", "b"), site.tasks.transfer.delay("b", "a")
    site.wait_for_spans(2, "first")
    latch("second").open()
    wait_until(lambda: control.why(one.id).cycle)
    shown = run("why", one.id).stdout
    assert re.search(r"one another: mutex:(.) -> mutex:. -> mutex:\1", shown)
    assert other.id in shown
    assert "told to kill" in run("cancel", other.id, "--terminate").stdout
    assert one.get(timeout=30) == "moved"


@pytest.mark.usefixtures("holder")
def test_a_block_is_told_as_an_event_a_signal_and_one_log_line(site):
    with start(site, "antflow", "events", "--watch", "--json") as watcher:
        # The worker was started without -E.
        site.workers[0].wait_for_log("Events of group {task} enabled by remote")
        waiter = site.tasks.deploy.delay("2")
        watcher.wait_for_log("\n")
        watcher.signal(signal.SIGINT)
        assert watcher.wait() == 0
        event = json.loads(watcher.log)
    told = {"reason": "BlockedOnMutex", "limit": "mutex:deploy-prod", "message": WAITING}
    assert event == {**told, "task_id": waiter.id, "name": "shop.deploy", "time": event["time"]}
    assert len(site.spans("blocked", **told, id=waiter.id, task="shop.deploy")) == 1
    assert site.workers[0].log.count(f"shop.deploy[{waiter.id}] blocked: {WAITING}") == 1


@pytest.mark.usefixtures("holder")
def test_execute_needs_no_project_code(site):
    url = site.redis.url
    command = [sys.executable, "-m", "celery", "-b", url, "antflow", "execute", "shop.plain"]
    command += ["--mutex", "deploy-prod", "--args", '{"value": 7}']
    task_id = subprocess.check_output(command, env=site.env(), text=True, timeout=60).strip()
    assert wait_until(lambda: status(task_id)).message == WAITING
    latch("holder").open()
    assert site.app.AsyncResult(task_id).get(timeout=30) == 7


@pytest.mark.usefixtures("holder")
def test_execute_says_what_it_waits_for_and_prints_the_result(site):
    with start(site, "antflow", "execute", "deploy", "--args", '["2"]', "--wait") as command:
        command.wait_for_log(WAITING)
        latch("holder").open()
        assert command.wait() == 0
        assert command.log.endswith('\n"deployed 2"\n')


@pytest.mark.usefixtures("holder")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_a_call_that_waits(site, number):
    with start(site, "antflow", "execute", "deploy", "--args", '["2"]', "--wait") as command:
        command.wait_for_log(WAITING)
        command.signal(number)
        assert command.wait() == 130
        result = site.app.AsyncResult(command.log.split()[0])
    wait_until(lambda: result.state == "REVOKED")


def test_an_interrupt_leaves_a_call_that_has_started(site):
    with start(site, "antflow", "execute", "deploy", "--args", '{"wait": "go"}', "--wait") as it:
        it.wait_for_log("Running on w1@test")
        it.signal(signal.SIGINT)
        assert it.wait() == 130
        assert "goes on" in it.log
        latch("go").open()
        assert site.app.AsyncResult(it.log.split()[0]).get(timeout=30) == "deployed 1"


def test_execute_exits_by_the_outcome(site, run, holder):
    failed = run("execute", "deploy", "--args", '["bad", "test"]', "--wait")
    assert failed.exit_code == 1 and "Failed: ValueError: no such version" in failed.stderr
    skipped = run("execute", "nightly", "--wait")
    assert skipped.exit_code == 3 and "skipped" in skipped.stderr
    late = run("execute", "deploy", "--wait", "--timeout", "0.5")
    assert late.exit_code == 124
    latch("holder").open()
    wait_until(lambda: site.app.AsyncResult(late.stdout.strip()).state == "REVOKED")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["plain"], "could be billing.plain or shop.plain"),
        (["deplyo"], "Did you mean shop.deploy?"),
        (["deploy", "--args", '{"verison": 1}'], "unexpected keyword argument 'verison'"),
        (["billing.plain", "--wait"], "ignore_result"),
    ],
)
def test_execute_sends_nothing_that_cannot_work(run, arguments, complaint):
    shown = run("execute", *arguments)
    assert (shown.exit_code, shown.stdout) == (2, "")
    assert complaint in shown.stderr


@pytest.mark.usefixtures("holder")
def test_purged_calls_end_as_revoked(site, run):
    waiters = [site.tasks.deploy.delay(str(n)) for n in range(1, 61)]
    wait_until(lambda: control.limits()[0].waiting == 60)
    run("purge", "mutex:deploy-prod")
    wait_until(lambda: {waiter.state for waiter in waiters} == {"REVOKED"}, interval=0.2)
    assert len(site.spans("deploy")) == 1


def test_a_run_is_listed_by_stage_and_cancelled_with_its_running_step(site, run):
    batch = site.tasks.batches.submit(range(4), run_id="order-7")
    site.wait_for_spans(1, "watch")
    wait_until(lambda: batch.stats().stages["watch"].waiting == 3)
    assert [line.split() for line in run("runs").stdout.splitlines()[1:]] == [
        ["order-7", "batches", "0", "of", "4", "succeeded", "upload", "0", "0", "0"],
        ["watch", "3", "1", "0"],
    ]
    waiters = control.list("stage:batches/watch", "pending")
    assert {call.message for call in waiters} == {"Waiting for stage watch (workers: 1)"}

    assert run("cancel", "order-7", "--terminate").stdout == "Run order-7 is cancelled.\n"
    wait_until(lambda: batch.stats().is_done)
    [listed] = json.loads(run("runs", "--json").stdout)
    assert (listed["id"], listed["cancelled"], listed["is_done"]) == ("order-7", 4, True)


def test_top_follows_the_store_on_a_terminal(site):
    ours, theirs = pty.openpty()
    seen = bytearray()
    command = site.celery_command("antflow", "top", "--interval", "0.1")
    env = {**site.env(), "TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=theirs) as top:
        os.close(theirs)
        try:
            wait_until(lambda: seen.extend(os.read(ours, 65536)) or b"No limits in use" in seen)
            control.pause("mutex:late-news")
            wait_until(lambda: seen.extend(os.read(ours, 65536)) or b"mutex:late-news" in seen)
            top.send_signal(signal.SIGINT)
            assert top.wait(30) == 0
        finally:
            top.kill()
            os.close(ours)
            control.resume("mutex:late-news")
