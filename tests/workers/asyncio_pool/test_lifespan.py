"""`@lifespan` on every pool that runs coroutines."""

import http.server
import threading

import pytest

from tests.harness import get_all, latch

SETUPS = {
    "prefork": {"pool": "prefork"},
    "spawned": {"pool": "prefork", "env": {"SPAWN": "1"}},
    "threads": {"pool": "threads"},
    "solo": {"pool": "solo"},
    "asyncio": {"pool": "asyncio"},
    "asyncio alone": {"pool": "asyncio", "env": {"WITHOUT_INSTALL": "1"}},
}


class SaysClientsPort(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = str(self.client_address[1]).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def url():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SaysClientsPort) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize("setup", SETUPS)
def test_each_process_has_one_session_until_after_its_last_call(make_site, url, setup):
    site, processes = make_site("lifespans"), 2 if SETUPS[setup]["pool"] == "prefork" else 1
    worker = site.start_worker(**SETUPS[setup])
    assert len(site.spans("second opens", after_first=True).by("pid")) == processes
    assert len({site.tasks.fetch.delay(url).get(timeout=30) for _ in range(6)}) <= processes

    last = site.tasks.fetch.delay(url, pause=True)
    site.wait_for_spans(1, "paused")
    worker.stop(wait=False)
    worker.wait_for_log("Warm shutdown")
    latch().open()
    assert worker.wait() == 0
    assert get_all([last])
    assert len(site.spans("open")) == len(site.spans("closed", is_closed=True)) == processes
    assert len(site.spans("second closes", before_first=True)) == processes
    assert not worker.problems()


@pytest.mark.parametrize("setup", ["prefork", "threads", "asyncio alone"])
def test_an_error_stops_the_worker_before_it_takes_a_message(make_site, url, setup):
    site = make_site("lifespans")
    (site.directory / "refuse").touch()
    site.tasks.fetch.delay(url)
    worker = site.start_worker(**SETUPS[setup], wait=False)
    assert worker.wait() != 0
    assert "ConnectionRefusedError: no service" in worker.log
    assert site.redis.client.llen("celery") == 1


def test_a_later_process_whose_lifespan_fails_tries_again_with_each_call(make_site, url):
    site = make_site("lifespans")
    worker = site.start_worker("--max-tasks-per-child=2", concurrency=1)
    (site.directory / "refuse").touch()
    get_all([site.tasks.fetch.delay(url) for _ in range(2)])
    site.wait_for_spans(1, "closed")
    worker.wait_for_log("A lifespan failed")
    with pytest.raises(ConnectionRefusedError):
        site.tasks.fetch.delay(url).get(timeout=30)
    (site.directory / "refuse").unlink()
    assert site.tasks.fetch.delay(url).get(timeout=30)
