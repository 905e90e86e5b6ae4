"""During a rolling upgrade, released workers and clients share one store with today's."""

import pytest

import celery_antflow
from tests.harness import Site, get_all, latch, wait_until
from tests.workers.upgrade import clients

COUNT = 8


@pytest.fixture(scope="module")
def site():
    """Both workers consume the default queue, and each has one more that is its own."""
    with Site("upgrade") as site:
        for code in ("old", "new"):
            site.start_worker(
                name=code, queues=["celery", code], released=code == "old", wait=False
            )
        for worker in site.workers:
            worker.wait_ready()
        yield site
        assert [worker.problems() for worker in site.workers] == [[], []]


def test_both_get_work_and_never_overlap_on_one_mutex(site):
    latch("jobs").open()
    # A holder keeps the mutex until both clients have sent, so that there is a line to share out.
    site.tasks.deploy.delay("holder", until="sent")
    site.wait_for_spans(1, "deploy-prod")
    ids = site.call(clients.send_deploys, COUNT, released=True) + clients.send_deploys(COUNT)
    latch("sent").open()

    get_all(map(site.app.AsyncResult, ids), timeout=60)

    deploys = site.spans("deploy-prod")
    assert len(deploys) == len(set(deploys.order("label"))) == len(ids) + 1
    assert deploys.peak() == 1
    assert deploys.order("token") == sorted(set(deploys.order("token")))
    assert {(span.worker, span.code) for span in deploys} == {
        ("old@test", "old"),
        ("new@test", "new"),
    }
    assert site.spans("pickled").peak() == 1
    # Each client reads the run that the other one submitted.
    assert clients.run_values("old") == [f"OLD {n}" for n in range(COUNT)]
    assert site.call(clients.run_values, "new", released=True) == [f"NEW {n}" for n in range(COUNT)]
    assert len(site.spans("upload")) == 2 * COUNT
    assert site.spans("upload").peak() == site.spans("poll").peak() == 1
    site.wait_for_spans(2, "completed", finished=True)
    site.assert_no_leaks()


@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
def test_a_release_by_one_starts_the_waiter_of_the_other(site, first, second):
    holder = site.tasks.deploy.apply_async(["holder"], {"until": "go"}, queue=first)
    site.wait_for_spans(1, "deploy-prod")
    waiter = site.tasks.deploy.apply_async(["waiter"], queue=second)
    wait_until(lambda: getattr(celery_antflow.status(waiter.id), "position", None) == 1)

    latch("go").open()

    get_all([holder, waiter])
    assert site.spans("deploy-prod").order("code") == [first, second]
    assert site.spans("deploy-prod").peak() == 1
    site.assert_no_leaks()


def consume(site, code, queue):
    site.app.control.add_consumer(queue, destination=[f"{code}@test"], reply=True, timeout=30)


def park_and_stop_consuming(site, code, queue):
    """Have one worker enter four calls, and leave their queue with no worker."""
    tasks = site.tasks
    celery_antflow.control.pause("mutex:deploy-prod")
    consume(site, code, queue)
    results = [
        tasks.deploy.apply_async(["late ack"], queue=queue),
        tasks.plain.apply_async(["deploy-prod", "per call"], queue=queue, mutex="deploy-prod"),
        tasks.deploy_latest.apply_async(["latest"], queue=queue),
        clients.pickled_chain("pickled", queue=queue),
    ]
    wait_until(lambda: len(celery_antflow.control.list(limit="mutex:deploy-prod")) == 4)
    site.app.control.cancel_consumer(queue, destination=[f"{code}@test"], reply=True, timeout=30)
    celery_antflow.control.resume("mutex:deploy-prod")
    wait_until(lambda: celery_antflow.status(results[0].id).unstaffed)
    return results


def test_what_an_old_worker_has_parked_a_new_one_runs(site):
    results = park_and_stop_consuming(site, "old", "from-old")

    consume(site, "new", "from-old")

    assert get_all(results) == ["late ack", "per call", "latest", "pickled"]
    assert site.spans("deploy-prod").order("code") == ["new"] * 4
    site.assert_no_leaks()


def test_what_a_new_worker_has_parked_waits_for_a_new_one_and_blocks_no_old_one(site):
    results = park_and_stop_consuming(site, "new", "from-new")

    consume(site, "old", "from-new")
    get_all([site.tasks.deploy.apply_async(["later"], queue="from-new")])
    assert site.spans("deploy-prod").order("label") == ["later"]
    consume(site, "new", "from-new")

    assert get_all(results) == ["late ack", "per call", "latest", "pickled"]
    assert site.spans("deploy-prod").order("code") == ["old"] + ["new"] * 4
    site.assert_no_leaks()


@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
def test_a_rate_that_one_has_spent_is_spent_for_the_other(site, first, second):
    assert site.call(clients.spend, first, 7, released=first == "old") == 7
    assert site.call(clients.spend, first, 7, released=second == "old") == 3
