"""The harness must be able to see a limit passed, a key left and a process left."""

import subprocess
import sys

import psutil
import pytest

from tests.harness import Span, Spans, get_all, latch, wait_until
from tests.harness.pages import REPOSITORY


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_spans_show_tasks_that_overlap_across_workers(make_site):
    site = make_site("plain", worker_prefetch_multiplier=1, task_acks_late=True)
    workers = site.start_workers(2, concurrency=1)
    results = [site.tasks.hold.delay(n) for n in range(3)]
    running = site.wait_for_spans(2, "hold")
    assert {span.pid for span in running} == {worker.child_pids()[0] for worker in workers}
    latch().open()
    assert get_all(results) == [0, 1, 2]
    assert site.spans("hold").peak() == 2
    assert set(site.spans().by("worker")) == {worker.name for worker in workers}


def test_peak_counts_weights_and_spans_that_never_ended():
    spans = Spans(
        Span(start=start, end=end, cost=cost)
        for start, end, cost in [(0, None, 1), (1, 2, 5), (2, 4, 1), (3, 4, 1)]
    )
    assert (spans.peak(), spans.peak("cost"), spans.finished().peak()) == (3, 6, 2)
    assert spans.most_starts_within(2) == 2


def test_a_key_that_never_expires_is_a_leak(make_site):
    site = make_site("plain")
    site.redis.client.set("antflow:{default}:2:anything", 1, ex=100)
    site.redis.client.set("antflow:{default}:2:lease:gone", 1)
    site.assert_no_leaks(leases_held=True)
    with pytest.raises(AssertionError, match=r"Left: \['antflow:\{default\}:2:lease:gone'\]"):
        site.assert_no_leaks(timeout=0)


def test_a_process_dies_with_the_tests_that_started_it(tmp_path):
    script = (
        "import os; from tests.harness import Process\n"
        f"process = Process(['sleep', '100'], {str(tmp_path / 'log')!r})\n"
        "print(process.pid, flush=True); os._exit(0)"
    )
    pid = int(subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY))
    wait_until(lambda: is_gone(pid))
