"""The subcommands on a store with calls in it, and no worker."""

import json
import re

import pytest
from celery import Celery

from celery_antflow import control
from celery_antflow.limits.needs import Need
from tests.harness import free_port
from tests.workers.monitor.commands import run_in_process
from tests.workers.monitor.parking import mutex, semaphore


def cells(text):
    """Split a table into cells, with durations and times masked."""
    text = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC", "TIME", text)
    text = re.sub(r"(?<![/\d,])[\d.]+s\b", "AGE", text)
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


def test_list_shows_calls_with_their_state_and_message(run, gate):
    gate.enter("ab", mutex("deploy-prod"), slots=1)
    assert cells(run("list").stdout) == [
        ["TASK ID", "NAME", "STATE", "FOR", "PLACE", "MESSAGE"],
        ["a", "shop.deploy", "running", "AGE", "-", "Running on w1@test"],
        ["b", "shop.deploy", "pending", "AGE", "1", "Waiting for mutex deploy-prod"],
    ]
    [call] = json.loads(
        run("list", "--limit=mutex:deploy-prod", "--state=pending", "--json").stdout
    )
    assert (call["task_id"], call["limit"], call["position"]) == ("b", "mutex:deploy-prod", 1)
    assert call["since"].endswith("+00:00")


def test_a_listing_says_when_there_is_another_page(run, gate):
    gate.enter("abcd", mutex("m"), slots=1)
    first, second = (run("list", "--page-size=2", f"--page={n}", "--json") for n in (1, 2))
    assert [call["task_id"] for call in json.loads(second.stdout)] == ["c", "d"]
    assert (first.stderr, second.stderr) == ("There are more: --page 2\n", "")


@pytest.mark.parametrize("listing", ["list", "limits", "runs"])
def test_an_empty_listing_is_no_error(run, listing):
    assert json.loads(run(listing, "--json").stdout) == []
    shown = run(listing)
    assert (shown.exit_code, shown.stdout) == (0, "")
    assert shown.stderr.startswith("No ")


def test_limits_shows_what_an_operator_has_changed(run, gate):
    gate.enter("abcd", semaphore("tenant", 1, "acme"))
    gate.enter("r", Need("rate", "api", 500, per=36_000))
    changed = run("set-limit", "semaphore:tenant", "2", "--for", "1h30m")
    assert (changed.stdout, changed.stderr) == ("semaphore:tenant is 2 for 1h 30m.\n", "")
    gate.exchange()
    run("pause", "rate:api")
    assert cells(run("limits").stdout) == [
        ["LIMIT", "SIZE", "USED", "WAITING", "LONGEST WAIT", "NOTES"],
        ["semaphore:tenant[acme]", "2", "2", "2", "AGE", "set by an operator until TIME (code: 1)"],
        ["rate:api", "500/36,000s", "0", "0", "-", "paused"],
        ["semaphore:tenant", "2", "0", "0", "-", "set by an operator until TIME"],
    ]
    assert run("top", "--once").stdout.count("\n") == 4
    assert len(json.loads(run("top", "--json").stdout)["limits"]) == 3
    assert (
        run("resume", "rate:api").exit_code == run("reset-limit", "semaphore:tenant").exit_code == 0
    )
    assert not re.search("paused|operator", run("limits").stdout)


def test_a_change_that_may_be_a_typing_error_is_pointed_out(run):
    assert "No call seems to use mutex:deplyo" in run("pause", "mutex:deplyo").stderr
    assert run("resume", "mutex:deploy").exit_code == 1
    assert run("reset-limit", "mutex:deploy").exit_code == 1


def test_a_change_names_what_else_still_holds(run):
    family, key = "semaphore:user", r"semaphore:user[bob\@example.com]"
    for name in (key, family):
        run("pause", name)
        resized = run("set-limit", name, "2").stdout
    assert resized.endswith(f"These keys keep a size of their own: {key}.\n")
    assert f"size that an operator set for its family {family}" in run("reset-limit", key).stdout
    assert f"These keys keep a pause of their own: {key}." in run("resume", family).stdout
    run("pause", family)
    assert "stays paused" in run("resume", "semaphore:user[bob@example.com]").stdout
    assert run("resume", family).stdout == f"{family} is resumed.\n"


def test_why_follows_a_holder_that_waits_in_turn(run, gate):
    gate.enter("a", semaphore("db", 1), slots=1)
    gate.enter("b", mutex("m"), semaphore("db", 1))
    gate.enter("c", mutex("m"))
    holder = ["HOLDER", "NAME", "STATE", "SINCE", "FOR", "MESSAGE"]
    assert cells(run("why", "c").stdout)[1:] == [
        ["c", "shop.deploy", "pending", "AGE", "1", "Waiting for mutex m"],
        [""],
        ["mutex:m: 1 of 1 used, 1 waiting, longest AGE"],
        holder,
        ["b", "shop.deploy", "pending", "TIME", "AGE", "Waiting for semaphore db (limit: 1)"],
        [""],
        ["semaphore:db: 1 of 1 used, 1 waiting, longest AGE"],
        holder,
        ["a", "shop.deploy", "running", "TIME", "AGE", "Running on w1@test"],
        [""],
        ["To end a stuck holder: antflow cancel --terminate HOLDER"],
    ]


def test_why_names_a_pause_and_a_queue_with_no_worker(run, gate):
    run("pause", "semaphore:tenant")
    gate.enter("a", semaphore("tenant", 1, "acme"))
    gate.enter("b", mutex("m"), queue="gpu")
    assert "or antflow resume semaphore:tenant\n" in run("why", "a").stdout
    assert "consumes queue gpu" in run("why", "b").stdout


def test_why_finds_the_holders_of_a_per_worker_semaphore(app, gate):
    gate.enter("ab", semaphore("gpu", 1, per_worker=True), slots=2)
    [holding] = control.why("b", app=app).limits
    assert (holding.limit.id, holding.holders[0].task_id) == ("semaphore:gpu@w1@test", "a")


@pytest.mark.parametrize("subject", ["no-such-id", "mutex:idle", "\udcff"])
def test_why_fails_for_what_the_store_does_not_hold(run, subject):
    shown = run("why", subject)
    assert (shown.exit_code, shown.stdout, shown.stderr.count("\n")) == (1, "", 1)
    assert json.loads(run("why", subject, "--json").stdout) is None


def test_events_without_watch_gives_the_calls_that_are_blocked_now(run, gate):
    gate.enter("ab", mutex("m"), slots=1)
    assert cells(run("events").stdout) == [
        ["TIME", "BlockedOnMutex", "shop.deploy[b]", "Waiting for mutex m"]
    ]


def test_purge_counts_before_it_drops(run, gate):
    gate.enter("abc", mutex("m"), slots=1)
    assert run("purge", "mutex:m", "--dry-run").stdout == "Would drop 2 waiting calls of mutex:m.\n"
    assert run("purge", "mutex:m").stdout == "Dropping 2 waiting calls of mutex:m.\n"
    assert run("purge", "mutex:m").stdout == "Dropping 0 waiting calls of mutex:m.\n"


def test_cancel_fails_for_a_running_call_unless_it_may_terminate(run, gate):
    gate.enter("ab", mutex("m"), slots=1)
    assert run("cancel", "b").stdout == "b is cancelled.\n"
    refused = run("cancel", "a")
    assert refused.exit_code == 1 and "--terminate" in refused.stderr
    assert run("cancel", "a", "--terminate").exit_code == 0


def test_users_text_cannot_steer_the_terminal(run, gate):
    name = "[bold]é\n\x1b]0;x\x07\u202e{0}"
    gate.enter(["a\r", "b"], mutex(name), slots=1, name="shop.\x1b[2J")
    for arguments in (["list"], ["limits"], ["why", "b"], ["events"], ["pause", f"mutex:{name}"]):
        shown = run(*arguments).stdout
        assert r"[bold]é\n\x1b]0;x\x07\u202e{0}" in shown
        assert shown.replace("\n", "").isprintable()
    assert json.loads(run("limits", "--json").stdout)[0]["id"] == f"mutex:{name}"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["set-limit", "db", "2"], "not a limit"),
        (["set-limit", "semaphore:db", "many"], "'many' is not a valid float"),
        (["set-limit", "semaphore:db", "-1"], "from 0 to"),
        (["set-limit", "semaphore:db", "2", "--for", "soon"], "such as 90s"),
        (["list", "--state", "stuck"], "'stuck' is not one of"),
        (["list", "--page", "0"], "--page"),
        (["cancel", "\udcff"], "valid Unicode"),
        (["why"], "Missing argument"),
        (["frobnicate"], "No such command"),
        (["execute", "a.b", "--args", "{version: 1}"], "not JSON"),
        (["execute", "a.b", "--args", "5"], "a JSON object"),
        (["execute", "a.b", "--timeout", "5"], "needs --wait"),
        (["execute", "a.b", "--wait"], "result backend"),
        (["execute", "a.b", "--mutex", ""], "needs a name"),
        (["--namespace", "a b", "limits"], "antflow_namespace"),
        (["--store", "http://127.0.0.1", "limits"], "must start with"),
    ],
)
def test_a_bad_argument_gets_one_line(run, arguments, complaint):
    shown = run(*arguments)
    assert (shown.exit_code, shown.stdout, shown.stderr.count("\n")) == (2, "", 1)
    assert complaint in shown.stderr


@pytest.mark.parametrize(
    "arguments",
    [["list"], ["top"], ["why", "a"], ["cancel", "a"], ["execute", "a.b"], ["events", "--watch"]],
)
def test_an_absent_server_gets_one_line_with_no_password(arguments):
    url = f"redis://:hunter2@127.0.0.1:{free_port()}"
    with Celery(broker=url, fixups=[], set_as_current=False) as app:
        shown = run_in_process(app, *arguments)
    assert (shown.exit_code, shown.stdout, shown.stderr.count("\n")) == (69, "", 1)
    assert "hunter2" not in shown.stderr


def test_the_flags_beat_settings_under_djangos_namespace(app, gate):
    gate.enter("a", mutex("m"))
    with Celery(fixups=[], set_as_current=False) as other:
        settings = {"CELERY_ANTFLOW_NAMESPACE": "other", "CELERY_ANTFLOW_STORE_URL": "memory://"}
        other.config_from_object(settings, namespace="CELERY")
        flags = ["--namespace", app.conf.antflow_namespace, "--store", app.conf.broker_url]
        assert "mutex:m" in run_in_process(other, *flags, "limits").stdout
