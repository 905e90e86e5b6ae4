"""What a worker reclaims after the store has lost its calls, or taken them back."""

import pytest

from celery_antflow.permit import Permit
from celery_antflow.store.protocol import MOST_IN_A_BATCH
from celery_antflow.worker.dispatch.custody import Custody
from celery_antflow.worker.dispatch.outbox import Outbox


@pytest.fixture
def custody():
    return Custody()


def grant(call_id, token="1", **fields):
    return {"id": call_id, "token": token, "slots": {}, "message": b"message", **fields}


def take(custody, *arguments, **fields):
    return custody.take(grant(*arguments, **fields), lambda each: Permit(1, each["slots"]), {})


def test_a_call_is_kept_until_the_store_has_heard_of_its_leave(custody):
    claim = take(custody, "a")
    assert custody.tokens == {"a": "1"}
    assert custody.on_leaves_answered([claim.leave("done")]) == []
    assert custody.tokens == {}


def test_a_leave_that_a_wiped_store_could_not_use_is_sent_again_after_the_reclaim(custody):
    claim = take(custody, "a")
    leaves = [claim.leave("snooze")]
    custody.on_data_loss(custody.tokens)
    assert custody.on_leaves_answered(leaves) == leaves
    assert custody.next_to_reclaim() == [claim]
    custody.on_reclaims_answered([claim], {"a": "1"})
    assert not custody.must_reclaim
    assert custody.on_leaves_answered(leaves) == []
    assert custody.tokens == {}


def test_after_a_reaping_only_the_calls_that_run_on_are_reclaimed(custody):
    running, _killed = take(custody, "running"), take(custody, "killed")
    custody.on_lease_reaped({running})
    assert custody.next_to_reclaim() == [running]


def test_a_call_that_another_worker_has_by_now_is_given_up(custody):
    claim = take(custody, "a")
    custody.on_data_loss(["a"])
    custody.on_reclaims_answered([claim], {})
    assert not custody.must_reclaim and custody.tokens == {}


def test_neither_a_batch_nor_a_dropped_call_is_reclaimed(custody):
    batch = take(custody, "batch", members=[grant("a"), grant("b")])
    take(custody, "dropped", fate="revoked")
    custody.on_data_loss(custody.tokens)
    assert custody.next_to_reclaim() == batch.members
    assert all(member.permit.lost for member in batch.members)


def test_many_calls_are_reclaimed_in_bounded_steps(custody):
    claims = [take(custody, str(n)) for n in range(MOST_IN_A_BATCH + 1)]
    custody.on_data_loss(custody.tokens)
    custody.on_reclaims_answered(custody.next_to_reclaim(), custody.tokens)
    assert custody.next_to_reclaim() == claims[-1:]


def test_a_call_that_is_granted_again_takes_its_permits_from_the_earlier_start(custody):
    earlier, later = take(custody, "a"), take(custody, "a", token="2")
    assert earlier.permit.lost and not later.permit.lost
    custody.on_leaves_answered([earlier.leave("stopped")])
    assert custody.tokens == {"a": "2"}


def test_members_share_the_permits_of_their_batch_until_the_last_has_left(custody):
    batch = take(custody, "batch", slots={"mutex:m": 0}, members=[grant("a"), grant("b")])
    outbox, left = Outbox(), []
    for member in batch.calls:
        assert member.permit.slots == {"mutex:m": 0}
        outbox.give_back(member, member.leave("done"))
        left.append([leave["id"] for leave in outbox.take_batch()["leave"]])
    assert left == [["a"], ["b", "batch"]]
