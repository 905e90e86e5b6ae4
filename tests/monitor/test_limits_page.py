"""The page that one line of config adds to Flower."""

import base64
import urllib.error

import pytest

from celery_antflow import control, status
from tests.harness import Site, latch, wait_until
from tests.harness.processes import find_program
from tests.monitor.flowers import LOGIN, run_flower

CONFIG = "import celery_antflow.flower"
MARKUP = "<img src=x onerror=\"document.title='run'\">{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def site():
    with Site("monitored") as site:
        site.start_worker("-E", pool="threads", concurrency=8)
        yield site


@pytest.fixture(scope="module")
def flower(site):
    with run_flower(site, config=CONFIG, prefix="ops") as flower:
        wait_until(lambda: site.tasks.plain.delay() and flower.json("/api/tasks"), interval=0.2)
        yield flower


@pytest.fixture
def line(site, flower):
    """The holder of a mutex whose name is markup, and its waiter."""
    holder = site.tasks.deploy.apply_async(kwargs={"env": MARKUP, "wait": "go"})
    site.wait_for_spans(1, "deploy")
    waiter = site.tasks.deploy.delay(env=MARKUP)
    flower.wait_for(waiter, result=f"Waiting for mutex deploy-{MARKUP}")
    yield holder, waiter
    latch("go").open()
    wait_until(lambda: not control.list())


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = find_program("chromium")
    for flag in (
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1280,800",
        f"--user-data-dir={tmp_path}",
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(find_program("chromedriver"))) as driver:
        login = {"Authorization": f"Basic {base64.b64encode(LOGIN.encode()).decode()}"}
        driver.execute_cdp_cmd("Network.enable", {})
        driver.execute_cdp_cmd("Network.setExtraHTTPHeaders", {"headers": login})
        yield driver


def test_the_page_escapes_names_and_links_holders_under_the_prefix(flower, line):
    page = flower.text("/limits")
    assert "mutex:deploy-&lt;img src=x" in page and "{{ 7 * 7 }}" in page
    assert "<img src=x" not in page
    assert f'href="/ops/task/{line[0].id}"' in page
    assert 'href="/ops/limits"' in flower.text("/tasks")


@pytest.mark.parametrize("path", ["/limits", "/limits?tables=1"])
def test_the_page_needs_flowers_login(flower, path):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        flower.text(path, login="ops:wrong")


def test_many_limits_go_on_to_another_page(flower):
    names = [f"mutex:idle-{n:02}" for n in range(51)]
    for name in names:
        control.pause(name)
    first, second = flower.text("/limits"), flower.text("/limits?page=2")
    for name in names:
        control.resume(name)
    assert names[49] in first and names[50] not in first and "?page=2" in first
    assert names[50] in second and names[49] not in second


def test_an_absent_store_is_said_on_the_page(make_site, make_redis):
    store = make_redis()
    site = make_site("monitored", antflow_store_url=store.url)
    with run_flower(site, config=CONFIG) as flower:
        assert "No limits in use." in flower.text("/limits")
        store.kill()
        assert str(store.port) in flower.text("/limits").partition("alert-danger")[2]


@pytest.mark.slow
def test_in_a_browser_the_page_is_live_and_a_waiter_can_be_revoked(site, flower, line, browser):
    def text(element_id):
        script = "return document.getElementById(arguments[0])?.innerText ?? ''"
        return " ".join(browser.execute_script(script, element_id).split())

    def click(by, name):
        # On a busy machine, Chromium can drop a mouse event that comes right after a page loads.
        element = browser.find_element(by, name)
        assert element.is_displayed()
        browser.execute_script("arguments[0].click()", element)

    holder, waiter = line
    browser.get(f"{flower.url}/workers")
    click("link text", "Limits")
    wait_until(lambda: f"mutex:deploy-{MARKUP} 1 of 1 1 " in text("antflow-limits"))

    site.tasks.batches.submit(range(4), run_id="order-7")
    wait_until(lambda: "upload 0 0 0 watch 3 1 0" in text("antflow-runs"))
    assert browser.title == "Limits · Flower"
    loaded = browser.execute_script("return performance.getEntriesByType('resource')")
    assert loaded and all(entry["name"].startswith(flower.url) for entry in loaded)

    browser.execute_script(f"document.querySelector('a[href$=\"{holder.id}\"]').click()")
    wait_until(lambda: "STARTED" in text("main-content"))
    assert browser.current_url == f"{flower.url}/task/{holder.id}"

    browser.get(f"{flower.url}/task/{waiter.id}")
    assert f"Waiting for mutex deploy-{MARKUP}" in text("main-content")
    click("id", "task-revoke")
    flower.wait_for(waiter, state="REVOKED")
    wait_until(lambda: status(waiter.id) is None)
