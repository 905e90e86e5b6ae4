"""Rates hold over all workers, on the store's clock.

A task logs its start a little after the store admits it, and on a loaded machine by a varying
amount. So the bounds here count from a moment before the first admission, which delay cannot break.
"""

import http.server
import itertools
import statistics
import threading
import time

import pytest

from celery_antflow import ConfigurationError, status
from celery_antflow.control import pause, purge, resume
from tests.harness import Site, Spans, get_all, latch, stays, wait_until


@pytest.fixture(scope="module")
def site():
    """Its two workers' clocks are five minutes apart."""
    with Site("throttled", antflow_lease=6) as site:
        for name, skew in [("ahead", "150"), ("behind", "-150")]:
            site.start_worker(queues=["celery", name], env={"CLOCK_SKEW": skew}, wait=False)
        for worker in site.workers:
            worker.wait_ready()
        yield site


def assert_no_faster(spans, rate, since):
    early = [n for n, span in enumerate(spans) if span.start - since < n / rate - 0.005]
    assert not early, [round(span.start - since, 3) for span in spans]


def median_gap(spans):
    starts = spans.order("start")
    return statistics.median(b - a for a, b in itertools.pairwise(starts))


def test_throttled_calls_are_evenly_spaced_and_charged_once(site):
    began = time.monotonic()
    get_all([site.tasks.paced.delay() for _ in range(100)], timeout=90)
    starts = site.spans("paced")
    assert len(starts) == 100
    assert_no_faster(starts, 10, began)
    admitted = sorted(starts.order("admitted"))
    assert min(b - a for a, b in zip(admitted, admitted[10:], strict=False)) > 0.999
    # A second charge for each call would make it 0.2.
    assert 0.09 < median_gap(starts) < 0.15
    assert not any(worker.problems() for worker in site.workers)


def test_calls_that_fell_due_while_every_worker_was_busy_do_not_start_in_a_burst(site):
    pause("rate:starts")
    paced = [site.tasks.paced.delay() for _ in range(15)]
    wait_until(lambda: all(status(result.id) for result in paced))
    busy = [site.tasks.busy.apply_async(queue=queue) for queue in ["ahead", "behind"] * 2]
    site.wait_for_spans(4, "busy")
    resume("rate:starts")
    stays(lambda: not site.spans("paced"), 1.5)
    freed = time.monotonic()
    latch().open()
    get_all(paced + busy)
    assert_no_faster(site.wait_for_spans(15, "paced"), 10, freed)


def test_request_and_token_budgets_both_hold_and_an_impossible_cost_fails_at_once(site):
    began = time.monotonic()
    results = [site.tasks.complete.delay(size) for size in [1] * 10 + [200] * 6]
    with pytest.raises(ConfigurationError, match="cost of 201 can never fit rate:tokens"):
        site.tasks.complete.delay(201).get(timeout=30)
    get_all(results)
    assert_no_faster(site.spans("complete"), 20, began)
    spent = 0
    for span in site.spans("complete"):
        spent += span.size
        assert spent <= 200 + 1000 * (span.start - began + 0.005)
    assert spent == 1210


def test_one_tenants_throttled_backlog_holds_no_shared_permit_and_no_process(site):
    backlog = [site.tasks.sync.delay("noisy") for _ in range(30)]
    get_all([site.tasks.sync.delay(f"quiet-{n}") for n in range(5)])

    def waiting():
        found = [status(result.id) for result in backlog]
        return [s for s in found if s and s.message == "Waiting for rate limit tenant[noisy]"]

    wait_until(lambda: len(waiting()) == 29)
    assert len(site.wait_for_spans(1, "sync", tenant="noisy")) == 1
    purge("rate:tenant[noisy]")


def test_a_throttle_in_text_is_one_budget_for_all_workers(site):
    results = [site.tasks.hourly.delay() for _ in range(5)]
    site.wait_for_spans(3, "hourly")
    wait_until(
        lambda: sum("rate limit" in getattr(status(r.id), "message", "") for r in results) == 2
    )
    assert len(site.spans("hourly")) == 3
    purge(f"rate:{site.tasks.hourly.name}")


def test_a_wrong_clock_ends_no_lease(site):
    results = [site.tasks.exclusive.delay() for _ in range(4)]
    site.wait_for_spans(1, "exclusive")
    stays(lambda: len(site.spans("exclusive")) == 1, 3)
    latch().open()
    get_all(results)
    assert site.spans("exclusive").peak() == 1


class StrictApi(http.server.BaseHTTPRequestHandler):
    """Allows three requests in any second."""

    def do_GET(self):
        now, arrivals = time.monotonic(), self.server.arrivals
        arrivals.append(now)
        self.send_response(429 if sum(now - then < 1 for then in arrivals) > 3 else 204)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_burst_of_one_does_not_trip_a_sliding_window_server(site):
    """The tasks ask for three in 1.5 s, which leaves a request half a second to get there."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StrictApi) as server:
        server.arrivals = []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/"
            get_all([site.tasks.fetch.delay(url, 2) for _ in range(4)])
        finally:
            server.shutdown()
    assert len(server.arrivals) == len(site.spans("fetched")) == 8


def test_the_total_rate_does_not_grow_with_the_workers(make_site):
    site = make_site("throttled")
    site.start_worker(pool="threads")
    began = time.monotonic()
    for _ in range(900):
        site.tasks.paced.apply_async(ignore_result=True)
    alone = site.wait_for_spans(20, "paced")
    site.start_workers(3, pool="threads")
    joined = len(site.spans("paced"))
    starts = site.wait_for_spans(joined + 30, "paced")
    together = Spans(starts[joined:])
    assert len(together.by("worker")) > 1
    assert_no_faster(starts, 10, began)
    assert 0.09 < median_gap(alone) < 0.15
    assert 0.09 < median_gap(together) < 0.15
