"""The pages and controls that we add to Flower, as the server sends them. No worker runs."""

import re

import pytest

from celery_antflow import control, status
from celery_antflow.send.brokers import broker_mark
from celery_antflow.store.records import route
from tests.harness import Site, wait_until
from tests.workers.monitor.flowers import CONSOLE, MARKUP, limit_path, run_flower
from tests.workers.monitor.parking import Gate, mutex, semaphore

DB = limit_path("semaphore:db")
HIDING = """
def format_task(task):
    task.args = task.args.replace("s3cret", "***")
    return task
"""


@pytest.fixture(scope="module")
def site():
    with Site("monitored") as site:
        yield site


@pytest.fixture(scope="module")
def flower(site):
    with run_flower(site, config=CONSOLE + HIDING, prefix="ops") as flower:
        yield flower


@pytest.fixture
def gate(site):
    """Stands in for a worker, on an emptied store."""
    if keys := site.redis.client.keys("antflow:*"):
        site.redis.client.delete(*keys)
    return Gate(site.app)


def tenants(gate, count):
    needs = {f"t{n}": [semaphore("tenant", 1, f"shop-{n:03}")] for n in range(count)}
    gate.enter_each(needs)


def test_a_limit_shows_its_holders_and_its_waiters_in_order(flower, gate):
    gate.enter("abc", semaphore("db", 1), slots=1)
    gate.enter("d", semaphore("db", 1), name="shop.hotfix", priority=-1)
    page = flower.page("/limits").follow("semaphore:db")
    assert page.url == flower.url + "/limits/semaphore%3Adb"
    assert "In use 1 of 1 Waiting 3" in page.text
    assert page.rows("holders") == ["1 shop.deploy a AGE Running on w1@test Terminate"]
    assert page.rows("waiters") == [
        f"{place} {call} AGE Waiting for semaphore db (limit: 1) Cancel"
        for place, call in enumerate(["shop.hotfix d", "shop.deploy b", "shop.deploy c"], 1)
    ]


def test_long_lists_are_paged_and_a_page_past_the_end_is_the_last(flower, gate):
    gate.enter([f"c{n}" for n in range(85)], semaphore("db", 25))
    first = flower.page(DB)
    assert "Holders 1 to 20 of 25" in first.text and "Waiters 1 to 50 of 60" in first.text
    assert len(first.follow("Next").rows("holders")) == 5
    for page in (2, 10**30):
        rows = flower.page(f"{DB}?page={page}").rows("waiters")
        assert [row.split()[:3:2] for row in rows] == [
            [str(n - 24), f"c{n}"] for n in range(75, 85)
        ]
    assert "past the end" in flower.page("/calls?page=9").text
    assert flower.page(f"{DB}?page=two").status == 400


@pytest.mark.parametrize("name", [MARKUP, "a/../b?c#d%41+ e", "two\nlines", " café 日本 "])
def test_any_name_stays_text_and_leads_to_its_own_page_and_controls(flower, gate, name):
    gate.enter("ab", mutex(name), slots=1, name=name)
    limit = f"mutex:{name}"
    for path in ("/limits", limit_path(limit), "/calls", "/task/b"):
        markup = flower.page(path).markup
        assert limit_path(limit) in markup or path == limit_path(limit)
        assert "<img src=x" not in markup
    paused = flower.page(limit_path(limit)).press("Pause")
    assert "<img src=x" not in paused.markup and paused.url.endswith(limit_path(limit))
    assert [(it.id, it.paused) for it in control.limits()] == [(limit, True)]


def test_keys_are_grouped_counted_and_found(flower, gate):
    tenants(gate, 120)
    gate.enter("w", semaphore("tenant", 1, "shop-077"))
    gate.enter("m", mutex("nightly"))
    page = flower.page("/limits?page=14")
    assert "121 limits in 2 families, with 1 call in line." in page.text
    rows = page.rows("limits")
    assert len(rows) == 1 + 5 + 1
    assert rows[0].startswith("semaphore:tenant 120 keys 120 1 AGE")
    assert rows[1].startswith("semaphore:tenant[shop-077] 1 of 1 1 AGE")

    family = page.follow("semaphore:tenant")
    assert "Keys 101 to 120 of 120" in family.follow("Next").follow("Next").text

    found = flower.page("/limits?q=SHOP-11")
    assert "10 limits found." in found.text
    assert found.rows("limits")[0].startswith("semaphore:tenant[shop-110]")
    assert "Limits 51 to 100 of 100" in flower.page("/limits?q=shop-0").follow("Next").text
    assert flower.page("/limits?q=*").rows("limits") == ["No limit in use has that in its name."]


def test_a_changed_key_is_named_even_if_its_family_hides_it(flower, gate):
    tenants(gate, 20)
    control.pause("semaphore:tenant[shop-017]")
    control.set_limit("semaphore:tenant[shop-018]", 4)
    page = flower.page("/limits")
    assert not any("shop-017" in row for row in page.rows("limits"))
    assert "semaphore:tenant[shop-017] (paused), semaphore:tenant[shop-018] (size 4)" in page.text


def test_an_idle_limit_has_a_page_and_anything_else_has_none(flower, gate):
    page = flower.page(DB)
    assert "No call holds or waits for this limit now." in page.text
    page.press("Pause")
    assert flower.page("/limits").rows("limits") == [
        "semaphore:db paused not in use 0 - No holders"
    ]
    for path, reason in {"/limits/db": "'db' is not a limit", "/runs/x": "has no run 'x'"}.items():
        missing = flower.page(path)
        assert missing.status == 404 and reason in missing.text
    assert flower.page("/task/gone%25s").status == 404


def test_pause_and_resume(flower, gate):
    gate.enter("ab", semaphore("db", 1), slots=1)
    page = flower.page(DB).press("Pause")
    assert "semaphore:db is paused." in page.text
    assert "which is paused" in page.rows("waiters")[0]
    assert "semaphore:db is paused." not in flower.page(DB).text
    gate.leave("a")
    assert gate.claim() == []
    page.press("Resume")
    assert gate.claim() == ["b"]
    assert "Changed in Flower by 127.0.0.1: semaphore:db is paused." in flower.process.log


def test_a_familys_pause_is_lifted_on_the_familys_page(flower, gate):
    tenants(gate, 2)
    flower.page(limit_path("semaphore:tenant")).press("Pause")
    assert flower.page("/limits").rows("limits")[0].startswith("semaphore:tenant 2 keys paused")
    key = flower.page(limit_path("semaphore:tenant[shop-000]"))
    assert "go to the family" in key.text and "Resume" not in key.text
    key.follow("semaphore:tenant").press("Resume")
    assert not any(limit.paused for limit in control.limits())


def test_set_and_reset_a_size(flower, gate):
    gate.enter("abc", semaphore("db", 1), slots=1)
    page = flower.page(DB).press("Set size", size="2", duration="1h30m")
    assert "semaphore:db is 2 for 1h 30m." in page.text
    assert "(limit: 2)" in page.rows("waiters")[0]
    assert control.limits()[0].override_until and gate.claim() == ["b"]
    assert "In use 2 of 1" in page.press("Reset size").text


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"size": ""}, "must be a number"),
        ({"size": MARKUP}, "must be a number"),
        ({"size": "nan"}, "must be a number from 0"),
        ({"size": "9" * 5000}, "must be a number from 0"),
        ({"size": "1.5"}, "whole number"),
        ({"size": "2", "duration": "soon"}, "such as 90s"),
        ({"size": "2", "duration": "0s"}, "above 0"),
    ],
)
def test_a_bad_size_is_refused_with_the_reason(flower, gate, fields, reason):
    page = flower.page(DB).press("Set size", **fields)
    assert page.status == 400 and reason in page.text and "<img src=x" not in page.markup
    assert page.follow("Go back").url.endswith(DB)
    assert not control.limits()


def test_cancel_a_waiter(flower, gate):
    gate.enter("abc", semaphore("db", 1), slots=1)
    page = flower.page(DB).press("Cancel", of="b")
    assert "b is cancelled." in page.text
    assert [row.split()[2] for row in page.rows("waiters")] == ["c"]


def test_cancel_says_so_if_the_waiter_has_started_meanwhile(flower, gate):
    gate.enter("ab", semaphore("db", 1), slots=1)
    page = flower.page(DB)
    gate.leave("a")
    gate.claim()
    assert "b had started, so it goes on." in page.press("Cancel").text
    assert status("b").state == "running"


def test_a_tasks_page_cancels_with_no_worker_up_and_shows_what_came_of_it(flower, gate):
    gate.enter("ab", semaphore("db", 1), slots=1)
    page = flower.page("/task/b").press("Cancel")
    assert page.url == flower.url + "/task/b" and "b is cancelled." in page.text
    assert "Status REVOKED" in page.text and ">Cancel</button>" not in page.markup
    gate.leave("a")
    assert gate.claim() == []


def test_a_call_that_sleeps_before_its_start_is_pending_and_says_why(site, flower, gate):
    debounced = site.tasks.index.delay("acme")
    delayed = site.tasks.deliver.apply_async(("acme", 1), countdown=600)
    for call, reason in ((debounced, "Debounced until"), (delayed, "Delayed until")):
        page = flower.page(f"/task/{call.id}")
        assert f"Now {reason}" in page.text and "Status PENDING Arguments ('acme'," in page.text
        assert ">Cancel</button>" in page.markup and "Terminate" not in page.text


def test_arguments_go_through_flowers_format_task(site, flower, gate):
    call = site.tasks.deliver.delay("acme", "s3cret")
    for path in ("/calls", limit_path("mutex:endpoint-acme"), f"/task/{call.id}"):
        assert "('acme', '***')" in flower.page(path).text


def test_a_holder_whose_lease_has_lapsed_is_lost_and_cannot_be_terminated(site, flower, gate):
    Gate(site.app, "dead@test", ttl=1).enter("a", semaphore("db", 1), slots=1)
    wait_until(lambda: status("a").lost_since)
    [row] = flower.page(DB).rows("holders")
    assert "Lost: the lease of dead@test lapsed at" in row and "Terminate" not in row
    assert flower.page("/limits").rows("limits")[0].endswith("shop.deploy a lost")


def test_a_waiter_at_a_rate_gets_an_estimate(flower, gate):
    gate.enter("abcd", needs=[{"id": "rate:api", "size": 2, "per": 36_000}], slots=4)
    first, second = flower.page(limit_path("rate:api")).rows("waiters")
    assert re.search(r"in about (9h 59m|10h \d+m): an estimate, from the rate", first)
    assert re.search(r"in about 1[45]h", second)
    assert "an estimate, from the rate" in flower.page("/task/c").text


def test_cancel_on_a_stale_page_says_that_the_call_has_ended(site, flower, gate):
    gate.enter(["finished"], semaphore("db", 1))
    page = flower.page("/task/finished")
    gate.claim()
    site.app.backend.mark_as_failure("finished", ValueError())
    gate.leave("finished")
    assert "finished had already ended, so nothing was cancelled." in page.press("Cancel").text


def test_a_notice_tells_of_a_pause_that_still_holds(flower, gate):
    key = "semaphore:tenant[shop-000]"
    tenants(gate, 1)
    for name in ("semaphore:tenant", key):
        control.pause(name)
    resumed = flower.page(limit_path(key)).press("Resume")
    assert f"{key} stays paused, since its family semaphore:tenant is." in resumed.text


def test_a_mutex_has_no_size_to_set(flower, gate):
    assert "Set size" not in flower.page(limit_path("mutex:m")).text


def test_a_limit_draws_its_use_and_its_line(flower, gate):
    gate.enter("abcde", semaphore("db", 2), slots=2)
    page = flower.page(DB)
    assert "In use, last hour: at most" in page.text and page.markup.count('<path d="M') >= 2


def test_a_purge_asks_first(flower, gate):
    gate.enter("abc", semaphore("db", 1), slots=1)
    question = flower.page(DB).press("Purge line")
    assert "Its line has 2 calls now." in question.text
    assert len(question.follow("Go back").rows("waiters")) == 2
    page = question.press("Purge line")
    assert page.rows("waiters") == ["No call waits."] and status("a").state == "running"


def test_a_call_that_flower_has_not_heard_of_still_has_a_page(flower, gate):
    gate.enter("ab", semaphore("db", 1), slots=1)
    holder = flower.page("/limits").follow("shop.deploy a")
    assert holder.url == flower.url + "/task/a"
    assert "Running on w1@test" in holder.text and "Holds semaphore:db" in holder.text
    assert "STARTED" in holder.text and "Terminate" in holder.text
    waiter = flower.page("/task/b")
    assert "Place in line 1" in waiter.text and "Cancel" in waiter.text


def test_an_adaptive_rate_shows_its_current_rate(flower, gate):
    gate.enter("a", needs=[{"id": "rate:api", "size": 200, "per": 3600, "min_rate": 1}], slots=1)
    assert "adaptive, now 200/h" in flower.page(limit_path("rate:api")).text


def test_queues_show_the_calls_that_lack_only_a_worker(site, flower, gate):
    ours, gpu = (route("default", queue, broker_mark(site.app)) for queue in ("celery", "gpu"))
    gate.exchange(subscription={"routes": [ours]})
    assert flower.page("/limits").rows("queues") == ["No call in the store waits for a worker."]
    gate.enter("abcd", semaphore("db", 3), slots=1, route=ours)
    page = flower.page("/limits")
    assert "2 calls without a worker." in page.text
    assert page.rows("queues") == ["celery 2 AGE Only a free worker is missing."]
    gate.enter("e", route=gpu)
    assert flower.page("/limits").rows("queues")[1] == "gpu 1 AGE No worker consumes this queue."


def test_a_fair_line_shows_whose_turn_each_call_is(flower, gate):
    control.pause("semaphore:db")
    gate.enter("abc", semaphore("db", 1), fair={"key": MARKUP, "weight": 1})
    gate.enter("d", semaphore("db", 1), fair={"key": "small", "weight": 2.5})
    page = flower.page(DB)
    rows = {row.split()[2]: row for row in page.rows("waiters")}
    assert list(rows).index("d") < list(rows).index("c")
    assert "Takes turns as small, with weight 2.5." in rows["d"]
    assert f"Takes turns as {MARKUP}, with" in rows["a"] and "<img src=x" not in page.markup


def test_calls_are_listed_by_state(flower, gate):
    gate.enter("ab", semaphore("db", 1), slots=1)
    gate.enter("c", mutex("m"), queue="gpu")
    unstaffed = "No worker consumes its queue."
    assert flower.page("/calls").follow("Pending").rows("calls") == [
        "1 shop.deploy b AGE Waiting for semaphore db (limit: 1) Cancel",
        f"2 shop.deploy c AGE Waiting for a worker on queue gpu {unstaffed} Cancel",
    ]


@pytest.mark.parametrize("path", ["/limits", DB, "/calls", "/runs", "/runs/x", "/task/a"])
def test_every_page_needs_flowers_login(flower, path):
    assert flower.open(flower.url + path, headers={"Authorization": "Basic eDp5"}).status == 401


@pytest.mark.parametrize(
    ("changes", "refused_with"),
    [
        ({"headers": {"Authorization": "Basic eDp5"}}, 401),
        ({"_xsrf": ""}, 403),
        ({"headers": {"Sec-Fetch-Site": "cross-site"}}, 403),
        ({"headers": {"Origin": "http://other.invalid"}}, 403),
    ],
)
def test_a_control_needs_the_login_the_token_and_our_origin(flower, gate, changes, refused_with):
    assert flower.page(DB).press("Pause", **changes).status == refused_with
    assert flower.page("/controls/pause/semaphore:db").status == 405
    assert not control.limits()


def test_a_control_leads_back_only_to_our_pages(flower, gate):
    refusal = flower.page(DB).press("Set size", back="//other.invalid/ops/limits")
    assert '<a href="/ops/limits">Go back' in refusal.markup


@pytest.mark.parametrize(
    ("options", "refused_with", "advice"),
    [([], 401, "--basic-auth"), (["--read-only"], 403, "without --read-only")],
)
def test_controls_that_are_off_say_how_to_turn_them_on(site, gate, options, refused_with, advice):
    gate.enter("ab", semaphore("db", 1), slots=1)
    login = {} if options else {"login": None}
    with run_flower(site, *options, config=CONSOLE, **login) as flower:
        page = flower.page(DB)
        assert advice in page.text and "disabled>Pause<" in page.markup
        assert advice in flower.page("/task/b").text
        for label in ("Pause", "Set size", "Purge line", "Cancel", "Terminate"):
            refusal = page.press(label, size="2", confirmed="yes")
            assert refusal.status == refused_with and advice in refusal.text
        assert flower.open(f"{flower.url}/api/task/revoke/b", {}).status == refused_with
    [limit] = control.limits()
    assert (limit.paused, limit.size, limit.waiting) == (False, 1, 1)


def test_a_flower_that_is_open_to_all_has_controls_and_says_when_the_store_is_away(
    make_site, make_redis, monkeypatch
):
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    store = make_redis()
    site = make_site("monitored", antflow_store_url=store.url)
    with run_flower(site, config=CONSOLE, login=None) as flower:
        assert "No limits in use." in flower.page("/limits").text
        assert flower.page(DB).press("Pause", _xsrf="").status == 403
        page = flower.page(DB).press("Pause")
        assert control.limits()[0].paused
        store.kill()
        failure = page.press("Resume")
        assert failure.status == 503 and str(store.port) in failure.text
        assert str(store.port) in flower.page("/limits").markup.partition("alert-danger")[2]
