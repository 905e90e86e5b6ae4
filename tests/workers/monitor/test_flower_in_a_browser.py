"""Flower's pages in Chromium, beside a real worker."""

import pytest

from celery_antflow import control, status
from tests.harness import Site, latch, wait_until
from tests.harness.browser import open_browser
from tests.workers.monitor.flowers import (
    CONSOLE,
    LOGIN,
    MARKUP,
    authorization,
    limit_path,
    run_flower,
)
from tests.workers.monitor.results import value_after_resending

pytestmark = pytest.mark.slow

MUTEX = f"mutex:deploy-{MARKUP}"


class Tab:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def text(self, selector):
        script = "return document.querySelector(arguments[0])?.innerText ?? ''"
        return " ".join(self.run(script, selector).split())

    def click(self, selector):
        # On a busy machine, Chromium can drop a mouse event that comes right after a page loads.
        element = wait_until(lambda: self.browser.find_elements("css selector", selector))[0]
        assert element.is_displayed()
        self.run("arguments[0].click()", element)

    def point_at(self, selector):
        event = "new PointerEvent('pointermove', {bubbles: true})"
        self.run(f"document.querySelector(arguments[0]).dispatchEvent({event})", selector)

    def top_of(self, selector):
        return self.run(
            "return document.querySelector(arguments[0]).getBoundingClientRect().top", selector
        )

    def resize(self, width):
        size = {"width": width, "height": 500, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


@pytest.fixture(scope="module")
def site():
    with Site("monitored") as site:
        site.start_worker("-E", concurrency=4)
        yield site


@pytest.fixture(scope="module")
def flower(site):
    with run_flower(site, config=CONSOLE, prefix="ops") as flower:
        wait_until(lambda: site.tasks.plain.delay() and flower.json("/api/tasks"), interval=0.2)
        yield flower


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        browser.execute_cdp_cmd("Network.enable", {})
        browser.execute_cdp_cmd("Network.setExtraHTTPHeaders", {"headers": authorization()})
        yield browser


@pytest.fixture
def tab(browser):
    tab = Tab(browser)
    tab.resize(1280)
    return tab


@pytest.fixture
def line(site, flower):
    """The holder of a mutex whose name is markup, and its three waiters."""
    calls = [site.tasks.deploy.delay(env=MARKUP, wait="go")]
    site.wait_for_spans(1, "deploy")
    for _ in range(3):
        calls.append(site.tasks.deploy.delay(env=MARKUP, wait="go"))
        flower.wait_for(calls[-1], result=f"Waiting for mutex deploy-{MARKUP}")
    yield calls
    control.resume(MUTEX)
    latch("go").open()
    wait_until(lambda: not control.list())


def row_of(call):
    return f"tr[data-key^='{call.id}']"


def test_an_operator_finds_a_stuck_line_and_clears_it(flower, line, tab):
    holder, first, second, third = line
    tab.browser.get(f"{flower.url}/workers")
    tab.click("nav a[href='/ops/limits']")
    wait_until(lambda: f"{MUTEX} 1 of 1 3 " in tab.text("#antflow-limits"))
    assert tab.browser.title == "Limits · Flower"
    loaded = tab.run("return performance.getEntriesByType('resource')")
    assert loaded and all(entry["name"].startswith(flower.url) for entry in loaded)

    tab.click("#antflow-limits .member a")
    tab.click("[data-key=pause] button")
    wait_until(lambda: "is paused" in tab.text("#antflow-notice"))
    tab.click(f"{row_of(first)} button")
    flower.wait_for(first, state="REVOKED")

    wait_until(lambda: "is cancelled" in tab.text("#antflow-notice"))
    tab.click(f"{row_of(second)} a")
    wait_until(lambda: f"deploy-{MARKUP}, which is paused" in tab.text("#antflow-call"))
    tab.click("[data-key=cancel] button")
    wait_until(lambda: tab.text("#task-page .badge") == "REVOKED")

    for button, call in [("purge", third), ("terminate", holder)]:
        tab.browser.get(flower.url + limit_path(MUTEX))
        tab.click(f"[data-key={button}] button")
        wait_until(lambda: tab.text("h1").endswith("?"))
        assert status(call.id)
        tab.click("main .btn-danger")
        flower.wait_for(call, state="REVOKED")
    wait_until(lambda: not control.list())


def test_a_tasks_page_is_live_and_cancels_for_one_who_has_logged_in_on_it(flower, line):
    _, first, second, _ = line
    with open_browser() as fresh:
        tab = Tab(fresh)
        fresh.get(f"{flower.url.replace('://', f'://{LOGIN}@')}/task/{second.id}")
        assert "place in line 2" in tab.text("#antflow-call").lower()
        control.cancel(first.id)
        wait_until(lambda: "place in line 1" in tab.text("#antflow-call").lower())
        tab.click("[data-key=cancel] button")
        wait_until(lambda: f"{second.id} is cancelled." in tab.text("#antflow-notice"))
    flower.wait_for(second, state="REVOKED")


def test_a_refresh_keeps_focus_typed_text_selection_and_scroll(site, flower, line, tab):
    tab.resize(390)
    tab.browser.get(flower.url + limit_path("mutex:deploy-{env}"))
    tab.browser.find_element("name", "q").send_keys("30m")
    tab.run("document.documentElement.style.scrollBehavior = 'auto'; scrollTo(0, 120)")
    read_at = tab.text("#antflow-read-at")
    control.pause("mutex:deploy-{env}")
    wait_until(lambda: tab.text("[data-key=resume]") and tab.text("#antflow-read-at") != read_at)
    assert tab.run("return document.activeElement.value") == "30m"
    assert tab.run("return scrollY") >= 120
    assert tab.run(
        "return [...document.querySelectorAll('main th, main td, main button')]"
        ".every((it) => it.getBoundingClientRect().right <= innerWidth)"
    )

    tab.run("scrollTo(0, 150)")
    tab.click("[data-key=resume] button")
    wait_until(lambda: "is resumed" in tab.text("#antflow-notice"))
    wait_until(lambda: tab.run("return scrollY") == 150)
    assert 0 < tab.top_of("#antflow-notice") < 500

    tab.browser.get(flower.url + limit_path(MUTEX))
    select = "getSelection().selectAllChildren(document.querySelector(arguments[0]))"
    tab.run(select, row_of(line[1]))
    selected = tab.run("return String(getSelection())")
    newcomer = site.tasks.deploy.delay(env=MARKUP)
    wait_until(lambda: tab.text(row_of(newcomer)))
    assert line[1].id in selected and tab.run("return String(getSelection())") == selected
    wait_until(lambda: "Selected text is not updated." in tab.text("#antflow-hint"))


def test_the_row_under_the_pointer_does_not_move(flower, line, tab):
    gone, pointed = row_of(line[1]), row_of(line[3])
    tab.browser.get(flower.url + limit_path(MUTEX))
    top = tab.top_of(pointed)
    tab.point_at(pointed)
    control.cancel(line[1].id)
    wait_until(lambda: tab.point_at(pointed) or tab.text(f"{gone}.is-gone button:disabled"))
    assert tab.top_of(pointed) == top and "Rows stay in place" in tab.text("#antflow-hint")
    tab.point_at("h1")
    wait_until(lambda: not tab.text(gone) and not tab.text("#antflow-hint"))


def test_limits_keep_their_places_when_their_order_changes(site, flower, line, tab):
    def names():
        return tab.run(
            "return [...document.querySelectorAll('.member a[href*=limits]')].map((a) => a.text)"
        )

    control.pause("mutex:deploy-other")
    other = site.tasks.deploy.delay(env="other")
    wait_until(lambda: status(other.id))
    tab.browser.get(f"{flower.url}/limits")
    assert names() == [MUTEX, "mutex:deploy-other"]
    control.purge(MUTEX)
    wait_until(lambda: f"{MUTEX} 1 of 1 0 " in tab.text("#antflow-limits"))
    assert names() == [MUTEX, "mutex:deploy-other"]
    tab.browser.refresh()
    assert names() == ["mutex:deploy-other", MUTEX]
    control.resume("mutex:deploy-other")


def test_a_failed_call_is_found_unfolded_and_sent_again(site, flower, tab):
    result = site.tasks.deliver.delay("Émile", "paid")
    wait_until(lambda: control.list(state="failed", search=result.id))
    tab.browser.get(f"{flower.url}/calls")
    tab.browser.find_element("name", "q").send_keys("émile\n")
    row = row_of(result)
    wait_until(lambda: "('Émile', 'paid')" in tab.text(row))
    assert "<b>" * 100 not in tab.text(row)
    tab.click(f"{row} summary")
    read_at = tab.text("#antflow-read-at")
    wait_until(lambda: tab.text("#antflow-read-at") != read_at)
    assert "<b>" * 100 in tab.text(row)
    latch("mended").open()
    tab.click(f"{row} button")
    wait_until(lambda: "was sent again" in tab.text("#antflow-notice"))
    assert value_after_resending(result) == "paid"


def test_a_run_appears_and_can_be_cancelled(site, flower, tab):
    tab.browser.get(f"{flower.url}/limits")
    run = site.tasks.batches.submit(range(4), run_id="order/7")
    wait_until(lambda: "upload 0 0 0 watch 3 1 0" in tab.text("#antflow-runs"))
    tab.click("#antflow-runs a")
    wait_until(lambda: tab.text("h1") == "order/7")
    tab.click("[data-key=cancel-run] button")
    tab.click("main .btn-danger")
    wait_until(lambda: run.stats().cancelled == 3)
    latch().open()
    wait_until(lambda: "done" in tab.text("#antflow-runs"))


def test_the_page_says_when_the_store_or_flower_is_away(make_site, make_redis, tab):
    store = make_redis()
    site = make_site("monitored", antflow_store_url=store.url)
    control.pause("mutex:nightly")
    with run_flower(site, config=CONSOLE) as flower:
        tab.browser.get(f"{flower.url}/limits")
        store.kill()
        wait_until(lambda: str(store.port) in tab.text("#antflow-problem"))
        assert "The figures below are old." in tab.text("#antflow-problem")
        assert "mutex:nightly" in tab.text(".is-old")
        store.start()
        wait_until(lambda: not tab.text("#antflow-problem") and not tab.text(".is-old"))
    wait_until(lambda: "Flower does not answer." in tab.text("#antflow-problem"))
