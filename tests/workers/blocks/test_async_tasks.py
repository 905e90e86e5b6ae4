"""`async def` tasks on real workers."""

import concurrent.futures
import socketserver
import threading

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from celery_antflow import status
from tests.harness import Site, get_all, latch, stays, wait_until

SHARED_PROCESS = ("threads", "asyncio")


@pytest.fixture(scope="module", params=["prefork", "threads", "solo", "asyncio"])
def site(request):
    with Site("coroutines") as site:
        site.pool = request.param
        site.start_worker(pool=site.pool, concurrency=4 if site.pool in SHARED_PROCESS else 1)
        yield site


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.accepted += 1
        for line in self.rfile:
            self.wfile.write(line)


@pytest.fixture
def echo_server():
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo)
    server.accepted, server.daemon_threads = 0, True
    threading.Thread(target=server.serve_forever, args=[0.02]).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_connection_lasts_from_call_to_call(site, echo_server):
    _, port = echo_server.server_address
    assert [site.tasks.echo.delay(port, text).get(timeout=30) for text in "abc"] == list("abc")
    assert echo_server.accepted == 1


def test_each_call_sees_its_own_request_in_its_tasks_and_threads_too(site):
    results = [site.tasks.whoami.delay(n) for n in range(4)]
    site.wait_for_spans(4 if site.pool in SHARED_PROCESS else 1, "whoami")
    latch().open()
    assert get_all(results) == [[[r.id, r.id, f"mutex:own-{n}"]] * 3 for n, r in enumerate(results)]
    site.assert_no_leaks()


def test_retry_autoretry_and_snooze_work(site):
    assert site.tasks.eventful.delay().get(timeout=30) == "done"
    assert site.spans("eventful").order("step") == [[0, 0], [1, 0], [2, 0], [2, 1]]


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("raised", KeyError),
        ("cancelled", concurrent.futures.CancelledError),
        ("a stray exit", KeyError),
    ],
)
def test_a_failure_is_the_calls_own_and_the_loop_goes_on(site, how, error):
    result = site.tasks.fail.delay(how)
    with pytest.raises(error):
        result.get(timeout=30)
    assert "in fail" in result.traceback
    assert site.tasks.eventful.delay().get(timeout=30) == "done"


@pytest.mark.parametrize("site", ["prefork", "asyncio"], indirect=True)
def test_the_soft_time_limit_is_raised_in_the_coroutine_and_stops_what_it_awaits(site):
    assert site.tasks.overrun.delay(catch=True).get(timeout=30) == "cleaned up"
    with pytest.raises(SoftTimeLimitExceeded):
        site.tasks.overrun.delay(catch=False).get(timeout=30)
    assert len(site.wait_for_spans(2, "inner", finished=True).by("pid")) == 1
    site.assert_no_leaks()


@pytest.mark.parametrize("site", ["asyncio"], indirect=True)
@pytest.mark.parametrize("limit", ["soft_time_limit", "time_limit"])
def test_a_call_past_its_time_limit_keeps_its_mutex_while_its_thread_runs(site, limit):
    first = site.tasks.in_thread.apply_async(**{limit: 0.5})
    site.wait_for_spans(1, "left")
    second = site.tasks.in_thread.delay()
    wait_until(lambda: status(second.id))
    stays(lambda: len(site.spans("thread")) == 1, 0.3)
    latch().open()
    get_all([first, second], propagate=False)
    assert (first.state, second.state, site.spans("thread").peak()) == ("FAILURE", "SUCCESS", 1)


def test_async_handlers_and_signal_receivers_are_awaited(site):
    failing, plain = site.tasks.handled.delay(), site.tasks.handled_function.delay()
    site.wait_for_spans(3, "task_postrun")
    ending = ["after_return", "task_postrun"]
    assert site.spans(task_id=plain.id).order() == ["before_start", "on_success", *ending]
    attempts = ["before_start", "on_retry", "task_postrun", "before_start"]
    failure = ["on_failure of the base", "on_failure"]
    assert sorted(site.spans(task_id=failing.id).order()) == sorted(attempts + failure + ending)
