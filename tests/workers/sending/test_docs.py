"""The examples of the pages on sending, migrating, batches and webhooks, on real workers."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from celery_antflow import control, status
from tests.harness import Site, get_all, latch, mark, wait_until


@pytest.fixture(scope="module")
def site():
    with Site("sending_docs", antflow_send_timeout=30) as site:
        site.start_workers(2, pool="threads", concurrency=4)
        yield site


def test_the_sending_page(site, monkeypatch):
    # The examples' tasks would end at once, so each waits at a paused limit until its `get`.
    limits = [
        "semaphore:sending.rebuild_index/unique",
        "semaphore:sending.sync/unique",
        "semaphore:sending.render/debounce",
        "mutex:deploy-prod",
    ]
    for limit in limits:
        control.pause(limit)
    get = site.app.AsyncResult.get

    def resume_and_get(result, **options):
        if limits:
            control.resume(limits.pop(0))
        return get(result, **options)

    monkeypatch.setattr(site.app.AsyncResult, "get", resume_and_get)
    exec(site.tasks.sending_uses, dict(site.tasks.sending))
    assert not limits


def test_the_recipe_for_celery_singleton(site):
    rebuild_index = site.tasks.migrating["rebuild_index"]
    first, other = rebuild_index.delay(1, "ana"), rebuild_index.delay(2, "ana")
    site.wait_for_spans(2, "work")
    assert rebuild_index.delay(1, "ben").id == first.id
    latch().open()
    assert get_all([first, other]) == [1, 2] and len(site.spans("work")) == 2


def test_the_recipe_for_celery_once(site):
    sync = site.tasks.migrating["sync"]
    first = sync.delay("docs", "a")
    site.wait_for_spans(1, "work")
    second, third = sync.delay("docs", "b"), sync.delay("docs", "c")
    assert first.id != second.id == third.id and status(second.id).state == "pending"
    latch().open()
    get_all([first, second])
    assert len(site.spans("work")) == 2 and site.spans("work").peak() == 1


def test_the_recipe_for_a_lock_with_retry(site):
    deploy = site.tasks.migrating["deploy"]
    results = [deploy.delay(version, "test") for version in range(10)]
    latch().open()
    assert get_all(results) == list(range(10))
    assert len(site.spans("work")) == 10 and site.spans("work").peak() == 1


def test_the_recipe_for_celery_batches(site):
    latch().open()
    results = site.tasks.migrating["count_click"].delay_many([("a",), ("b",)])
    assert get_all(results) == ["a", "b"] and site.spans("work").order("value") == [["a", "b"]]


def test_the_page_on_batches(site):
    exec(site.tasks.batches_uses, names := dict(site.tasks.batches))
    assert names["vector"] == [8]
    texts = ["x" * (n % 9) for n in range(640)]
    control.pause("rate:requests")
    results = names["embed"].delay_many(("small", text) for text in texts)
    control.resume("rate:requests")
    assert get_all(results, timeout=60) == [[len(text)] for text in texts]
    assert site.spans("embed").order("texts") == [1] + [64] * 10


class Endpoints(BaseHTTPRequestHandler):
    def do_POST(self):
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        endpoint = self.path.strip("/")
        is_down = endpoint in self.server.down
        mark("refused" if is_down else "received", endpoint=endpoint, id=event["id"])
        self.send_response(503 if is_down else 204)
        self.end_headers()


@pytest.fixture
def endpoints(site):
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoints) as server:
        (site.directory / "port").write_text(str(server.server_port))
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_the_page_on_webhooks(site, endpoints):
    page, endpoints.down = SimpleNamespace(**site.tasks.webhooks), {"dead"}
    dead = [page.deliver.delay("dead", {"id": n}) for n in range(2)]
    get_all([page.deliver.delay("live", {"id": n}) for n in (0, 1, 0, 2)])
    assert page.deliver.delay("live", {"id": 1}).get(timeout=30) == 204
    wait_until(lambda: {call.task_id for call in page.given_up("503")} == {it.id for it in dead})
    endpoints.down = set()
    assert page.replay() == 2
    site.wait_for_spans(2, "received", endpoint="dead")
    assert site.spans("refused").order("id") == [0, 0, 1, 1]
    assert site.spans("received", endpoint="live").order("id") == [0, 1, 2]
    assert site.spans("received", endpoint="dead").order("id") == [0, 1]


def test_the_recipe_for_rate_limit(site):
    latch().open()
    sent_at = time.monotonic()
    get_all([site.tasks.migrating["send_mail"].delay(n) for n in range(9)])
    assert all(run.start - sent_at >= n / 4 - 0.01 for n, run in enumerate(site.spans("work")))
