"""The stand-in, through the official client: its counts must be able to show a fault."""

import contextlib
import time

import openai
import pytest

from batches import steps
from stand_in.meter import AT_ONCE, PER_SECOND, Meter, RefusedError

REQUEST = '{"custom_id": "é", "body": {"model": "m"}}\n'.encode()


def upload():
    return steps.client().files.create(file=("a.jsonl", REQUEST), purpose="batch").id


def create(file_id):
    return steps.client().batches.create(
        input_file_id=file_id, endpoint="/v1/chat/completions", completion_window="24h"
    )


def test_a_file_comes_back_as_it_was_sent(stand_in):
    assert steps.client().files.content(upload()).content == REQUEST


def test_one_upload_too_many_gets_429_with_retry_after(stand_in):
    with contextlib.ExitStack() as others:
        for _ in range(AT_ONCE["upload"]):
            others.enter_context(stand_in.meter.admit("upload"))
        with pytest.raises(openai.RateLimitError) as refusal:
            upload()

    assert steps.seconds_to_wait(refusal.value) == 1
    assert stand_in.counts()["refused"] == {"over 2 upload calls at once": 1}


def test_the_rate_counts_over_a_sliding_second(monkeypatch):
    meter = Meter()

    def call_at(moment):
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: moment)
            with meter.admit("batch"):
                pass

    for _ in range(PER_SECOND):
        call_at(10.5)
    with pytest.raises(RefusedError, match="calls a second"):
        call_at(11.4)
    call_at(11.5)


def test_a_second_submission_is_counted(stand_in):
    file_id = upload()
    create(file_id)
    assert stand_in.counts()["submitted_twice"] == 0
    create(file_id)
    assert stand_in.counts()["submitted_twice"] == 1


def test_a_file_is_unwatched_until_its_batch_is_polled(stand_in):
    batch = create(upload())
    assert stand_in.counts()["unwatched"] < stand_in.counts()["unwatched"]
    steps.client().batches.retrieve(batch.id)
    assert stand_in.counts()["unwatched"] == stand_in.counts()["unwatched"]
