"""What must hold on every pool."""

import pytest

from tests.harness import Site, get_all, latch
from tests.workers.gate.helpers import hold_mutex, wait_in_line

LEASE = 2


@pytest.fixture(scope="module", params=["prefork", "threads", "gevent", "solo", "asyncio"])
def site(request):
    # A solo worker that starts a call from the store still has a read of the broker under way,
    # which can prefetch one message. That message then waits for the call.
    sending = {"antflow_send_to": "broker"} if request.param == "solo" else {}
    with Site("gate", antflow_lease=LEASE, worker_prefetch_multiplier=1, **sending) as site:
        site.pool = request.param
        site.start_workers(2, pool=site.pool, concurrency=1 if site.pool == "solo" else 3)
        yield site
        site.stop_workers()
        site.assert_no_leaks()


def test_limits_are_reached_and_never_passed(site):
    results = [site.tasks.pair.delay(0, wait="go")]
    site.wait_for_spans(1, "pair")
    results += [site.tasks.pair.delay(n, wait="go") for n in range(1, 10)]
    site.wait_for_spans(2, "pair")
    results += [site.tasks.locked.delay(n, seconds=0.01) for n in range(20)]
    results += [site.tasks.plain.delay(n) for n in range(10)]
    latch().open()
    get_all(results)
    assert (site.spans("pair").peak(), site.spans("locked").peak()) == (2, 1)


def test_a_waiter_takes_no_slot(site):
    hold_mutex(site)
    waiters = [site.tasks.locked.delay(n) for n in range(20)]
    wait_in_line(waiters[-1])
    assert site.tasks.plain.delay(1).get(timeout=30) == 1
    latch("holder").open()
    assert get_all(waiters) == list(range(20))


def test_a_busy_loop_keeps_its_lease(site):
    busy = site.tasks.spin.delay(3 * LEASE)
    site.wait_for_spans(1, "spin")
    get_all([busy, site.tasks.locked.delay()])
    assert site.spans().peak() == 1
    assert site.spans("spin").order("lost") == [False]
