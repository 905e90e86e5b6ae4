"""A batch that is dropped, resized, seated or damaged before it starts loses none of its calls."""

import pytest

from celery_antflow.store.records import tag
from tests.store.rig import HOUR, LEASE, Worker, call, semaphore
from tests.store.test_blocks import overtake_until_seated


class BatchWorker(Worker):
    def __init__(self, rig, name="worker", slots=4):
        #: The ids of the calls of each batch that has started here.
        self.batches = []
        super().__init__(rig, name, slots, ["q"])

    def _take(self, grant):
        if members := grant.get("members", []):
            self.batches.append([member["id"] for member in members])
        for each in *members, grant:
            super()._take(each)


def member(call_id, limit, *, size=4, summed=False):
    record = call(call_id, limit, batch={"tag": "t", "size": size, "max_wait": HOUR})
    if summed:
        record["per_worker" if limit.per_worker else "needs"][0]["summed"] = True
    return record


def members(count, limit, **options):
    return [member(f"c{n}", limit, **options) for n in range(count)]


def test_a_batch_that_an_operators_size_no_longer_fits_is_split(rig):
    worker = BatchWorker(rig)
    worker.enter(call("holder", semaphore(4, cost=4)), *members(4, semaphore(4), summed=True))
    rig.override("semaphore:s", size=2)
    worker.finish("holder")
    rig.settle()
    assert worker.batches == [["c0", "c1"]]
    rig.finish_all()
    assert worker.batches == [["c0", "c1"], ["c2", "c3"]]


@pytest.mark.parametrize("name", ["semaphore:s", "semaphore:s@worker"])
def test_a_batch_that_a_workers_own_size_no_longer_fits_is_split(rig, name):
    worker = BatchWorker(rig, slots=0)
    worker.enter(*members(4, semaphore(4, per_worker=True), summed=True))
    rig.override(name, size=2)
    worker.slots = 1
    worker.exchange()
    rig.finish_all()
    assert worker.batches == [["c0", "c1"], ["c2", "c3"]]


def test_a_member_that_leaves_a_ready_batch_gives_back_its_share(rig):
    worker = BatchWorker(rig, slots=0)
    worker.enter(*members(4, semaphore(4), summed=True), call("next", semaphore(4)))
    rig.store.call("drop", {"tag": tag("task", "c1")})
    worker.slots = 2
    worker.exchange()
    rig.settle()
    assert worker.batches == [["c0", "c2", "c3"]]
    assert "next" in worker.running
    rig.assert_ends_clean()


def test_purging_a_line_drops_each_call_of_a_waiting_batch(rig):
    worker = BatchWorker(rig)
    worker.enter(call("holder", semaphore(1)), *members(4, semaphore(1)))
    rig.store.call("drop", {"line": "semaphore:s"})
    rig.assert_ends_clean()
    assert (rig.started, sorted(rig.fates)) == (["holder"], ["c0", "c1", "c2", "c3"])


def seat_a_batch(rig):
    worker, process = BatchWorker(rig), rig.process()
    process.hold("b0", semaphore(1))
    worker.enter(*members(2, semaphore(1), size=2))
    overtake_until_seated(worker, process, semaphore(1))
    process.finish("b2")
    return worker


def test_blocks_do_not_starve_a_batch(rig):
    worker = seat_a_batch(rig)
    rig.assert_ends_clean()
    assert worker.batches == [["c0", "c1"]]


def test_a_batch_that_never_reached_its_worker_goes_to_another(rig):
    seat_a_batch(rig).die()
    other = BatchWorker(rig, "other")
    rig.advance(2 * LEASE)
    rig.assert_ends_clean()
    assert (other.batches, rig.fates) == ([["c0", "c1"]], {})


def test_the_calls_of_a_batch_whose_record_is_lost_gather_again(rig):
    worker = BatchWorker(rig)
    worker.enter(call("holder", semaphore(1)), *members(4, semaphore(1)))
    rig.store.client.hdel(rig.store.key("calls"), rig.record("c0")["batch"]["id"])
    worker.finish("holder")
    rig.advance(2 * HOUR)
    rig.assert_ends_clean()
    assert worker.batches == [["c0", "c1", "c2", "c3"]]
