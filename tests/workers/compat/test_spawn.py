"""Pool processes that are spawned behave like those that are forked."""

import signal

import pytest

from tests.harness import Site, get_all, latch, stays
from tests.harness.lines import parked

LEASE = 4


@pytest.fixture(scope="module")
def site():
    with Site("spawned", antflow_lease=LEASE) as site:
        site.start_worker(env={"TMPDIR": str(site.directory)})
        assert site.tasks.start_method.delay().get(timeout=60) == "spawn"
        yield site
        assert list(site.directory.glob("antflow-lease-*"))
        site.stop_workers()
        assert not list(site.directory.glob("antflow-lease-*"))


def test_a_task_sends_children_with_limits_of_their_own(site):
    def send(n):
        return site.app.AsyncResult(site.tasks.parent.delay(n).get(timeout=60))

    first = send(0)
    site.wait_for_spans(1, "child")
    second = parked(send(1))
    latch().open()
    assert get_all([first, second]) == [0, 1]
    assert site.spans("child").peak() == 1


def test_snoozes_blocks_coroutines_and_pipelines_work(site):
    assert get_all([site.tasks.snoozer.delay(), site.tasks.coroutine.delay()]) == [1, "awaited"]
    assert [result.value for result in site.tasks.pipeline.run([1, 2])] == [4, 8]


def test_a_call_learns_that_its_permit_is_lost_while_the_worker_is_frozen(site):
    (worker,) = site.workers
    site.tasks.watchful.delay()
    (started,) = site.wait_for_spans(1, "watchful")
    assert started.lost_at_first is False
    worker.signal(signal.SIGSTOP)
    try:
        stays(lambda: not site.spans("watchful").finished(), LEASE)
        latch().open()
        (ended,) = site.wait_for_spans(1, "watchful", finished=True)
    finally:
        worker.signal(signal.SIGCONT)
    assert ended.lost is True
