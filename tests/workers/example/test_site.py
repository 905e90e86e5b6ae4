"""The example's site as people use it: in Chromium, with a real worker behind it."""

import json
import os
import signal

import pytest
from selenium.webdriver import ActionChains

from tests.harness import wait_until
from tests.harness.browser import open_browser
from tests.workers.example.shop import EXAMPLE, Shop

pytestmark = pytest.mark.slow

SAMPLE = EXAMPLE / "batches/samples/reviews.jsonl"
FLOWER = "http://127.0.0.1:1/flower"


class Visitor:
    """Reads the page in single scripts, since a refresh can replace an element at any moment."""

    def __init__(self, browser, url):
        self.browser, self.url = browser, url

    def open(self, path):
        self.browser.get(self.url + path)

    def field(self, name):
        return self.browser.find_element("name", name)

    def submit(self):
        # On a busy machine, Chromium can drop a mouse event that comes right after a page loads.
        self.browser.execute_script("window.isOld = true; document.querySelector('button').click()")
        wait_until(lambda: self.read("!window.isOld && document.readyState == 'complete'"))

    def read(self, expression):
        return self.browser.execute_script(f"return {expression}")

    @property
    def text(self):
        return self.read("document.body.innerText")

    @property
    def rows(self):
        """The cells of the last table, without its heading."""
        table = "[...document.querySelectorAll('table')].pop()"
        return self.read(f"[...{table}.rows].map(r => [...r.cells].map(c => c.innerText))")[1:]

    def links(self):
        return self.read("[...document.querySelectorAll('#live a')].map(link => link.href)")

    def wait_for_state(self, call_id, state):
        def states():
            return [row[2] for row in self.rows if row[4] == call_id]

        wait_until(lambda: states() == [state], message=states, interval=0.1)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def shop():
    """A deploy here runs until something stops it, and a batch until it is cancelled."""
    flags = "--batch-seconds=600", "--upload-seconds=0"
    with Shop(*flags, DEPLOY_RESTART_SECONDS=600, FLOWER_URL=FLOWER) as shop:
        shop.start_workers(1)
        shop.serve()
        yield shop


@pytest.fixture
def visitor(shop, browser):
    yield Visitor(browser, shop.url)
    browser.get("about:blank")
    shop.call("cancel_everything")


def test_a_refresh_updates_the_table_and_leaves_the_form_alone(shop, visitor):
    visitor.open("/")
    visitor.field("environment").send_keys("staging")
    visitor.field("version").send_keys("2.0-rc7")

    visitor.wait_for_state(shop.call("order", "qa", "1"), "Running")

    assert visitor.read("document.activeElement.name") == "version"
    visitor.submit()
    [ordered] = shop.call("rows", "deploys.Deployment", version__contains="rc7")
    assert ordered["environment"] == "staging"
    assert visitor.field("environment").get_attribute("value") == "staging"
    assert visitor.field("version").get_attribute("value") == ""


def test_rows_stay_under_the_pointer_and_a_waiting_deploy_can_be_cancelled(shop, visitor):
    shop.call("hold", "deploy-dev")
    waiting = shop.call("order", "dev", "1")
    visitor.open("/")
    button = visitor.browser.find_element("css selector", f"button[value='{waiting}']")
    ActionChains(visitor.browser).move_to_element(button).perform()
    place = button.rect

    # With the pointer elsewhere, a running deploy would go above the waiting one.
    visitor.wait_for_state(shop.call("order", "qa", "1"), "Running")

    assert button.rect == place
    ActionChains(visitor.browser).click().perform()
    wait_until(lambda: "The deploy is cancelled." in visitor.text, interval=0.1)
    visitor.wait_for_state(waiting, "Revoked")
    ActionChains(visitor.browser).move_to_element(visitor.field("version")).perform()


def test_a_selected_id_stays_selected_while_its_row_changes(shop, visitor):
    shop.call("hold", "deploy-dev")
    call_id = shop.call("order", "dev", "1")
    visitor.open("/")
    visitor.wait_for_state(call_id, "Waiting for mutex deploy-dev")
    visitor.read("getSelection().selectAllChildren(document.querySelector('#live code'))")

    shop.call("release")

    visitor.wait_for_state(call_id, "Running")
    assert visitor.read("getSelection().toString()") == call_id


def test_every_ending_of_a_deploy_shows_as_what_it_was(shop, visitor):
    visitor.open("/")
    terminated = shop.call("order", "prod", "1")
    visitor.wait_for_state(terminated, "Running")
    revoked, killed = shop.call("order", "prod", "2"), shop.call("order", "prod", "3")
    visitor.wait_for_state(revoked, "Waiting for mutex deploy-prod")

    shop.call("revoke", revoked)
    visitor.wait_for_state(revoked, "Revoked")
    wait_until(lambda: shop.call("has_started", terminated))
    shop.call("revoke", terminated, terminate=True)
    visitor.wait_for_state(terminated, "Terminated")
    wait_until(lambda: shop.call("has_started", killed))
    os.kill(shop.call("process_of", killed), signal.SIGKILL)

    wait_until(lambda: "Failed: Its worker's process died." in visitor.text, interval=0.1)
    # They are in the database now, and so outlast Celery's results.
    shop.redis.client.delete(*shop.redis.client.keys("celery-task-meta-*"))
    visitor.open("/")
    visitor.wait_for_state(revoked, "Revoked")
    visitor.wait_for_state(terminated, "Terminated")


def test_after_a_burst_the_running_deploys_come_first_with_links_to_flower(shop, visitor):
    ids = [shop.call("order", name, "1") for name in ["prod", "staging", "qa"] * 20]
    wait_until(lambda: sum(shop.call("has_started", call_id) for call_id in ids) == 3)

    visitor.open("/")

    assert [row[2] for row in visitor.rows[:3]] == ["Running"] * 3
    assert set(visitor.links()[:60]) == {f"{FLOWER}/task/{call_id}" for call_id in ids}
    assert "60 running or waiting" in visitor.text


def test_a_cancelled_run_says_so_and_offers_no_answers(shop, visitor):
    visitor.open("/batches/")
    visitor.field("files").send_keys(str(SAMPLE))
    visitor.submit()
    wait_until(lambda: visitor.rows[0][2] == "Batch in progress; no answers yet", interval=0.1)
    run_id = visitor.browser.current_url.split("/")[-2]

    shop.call("cancel", run_id)

    wait_until(lambda: "0 succeeded, 0 failed and 1 cancelled" in visitor.text, interval=0.1)
    wait_until(lambda: visitor.rows[0][2].startswith("Cancelled here. Its batch"), interval=0.1)
    assert visitor.links() == []
    visitor.open("/batches/")
    assert (visitor.rows[0][0], visitor.rows[0][3].split(":")[0]) == (run_id, "Cancelled")


def test_too_many_files_get_a_message_that_names_the_bound(visitor, tmp_path):
    paths = [tmp_path / f"{n}.jsonl" for n in range(101)]
    for path in paths:
        path.write_text(json.dumps({"custom_id": path.name}))
    visitor.open("/batches/")
    visitor.field("files").send_keys("\n".join(map(str, paths)))

    visitor.submit()

    assert "That is too many files. Choose at most 100." in visitor.text


def test_with_redis_down_the_site_says_so_and_records_nothing(closing, browser):
    shop = closing(Shop())
    server = shop.serve()
    visitor = Visitor(browser, shop.url)
    earlier = shop.call("order", "qa", "1")
    visitor.open("/")
    visitor.field("environment").send_keys("staging")
    visitor.field("version").send_keys("2")

    shop.redis.kill()

    visitor.wait_for_state(earlier, "Unknown")
    visitor.submit()
    assert "Nothing was sent: Redis cannot be reached" in visitor.text
    assert visitor.field("environment").get_attribute("value") == "staging"
    assert len(shop.call("rows", "deploys.Deployment")) == 1
    # Celery logs each of its tries, which take 20 seconds in all.
    assert "Retry" not in server.log
    visitor.open("/batches/")
    visitor.field("files").send_keys(str(SAMPLE))
    visitor.submit()
    assert "Nothing was started" in visitor.text and "Redis cannot be reached" in visitor.text
    assert shop.call("rows", "batches.Job") == list(shop.directory.glob("batches/*")) == []

    server.kill()
    wait_until(lambda: "The site does not answer" in visitor.text, interval=0.1)
