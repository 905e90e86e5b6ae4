import io
import json
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from django.conf import settings
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import CommandError, call_command
from django.test import Client

from batches import steps
from batches.jobs import create_jobs
from batches.jsonl import read_requests
from batches.models import Job
from batches.tasks import api, pipeline
from celery_antflow import Snooze

SAMPLE = settings.BASE_DIR / "batches/samples/reviews.jsonl"


def make_jobs(count):
    return create_jobs([read_requests("a.jsonl", SAMPLE.read_bytes())] * count, uuid.uuid4())


def post(**files):
    uploads = [SimpleUploadedFile(f"{name}.jsonl", content) for name, content in files.items()]
    return Client().post("/batches/", {"files": uploads}, follow=True)


def test_every_file_ends_with_its_answers_or_its_reason(stand_in):
    results = pipeline.run(make_jobs(3))

    [failure] = [result for result in results if not result.is_success]
    assert failure.stage == "submit_and_poll"
    assert "fails one batch in 3" in str(failure.error)
    for result in results:
        if result.is_success:
            answers = Path(result.value, "output.jsonl").read_text().splitlines()
            ids = [json.loads(answer)["custom_id"] for answer in answers]
            assert ids == ["review-1", "review-2", "review-3"]


def test_retrying_a_failed_file_submits_a_new_batch_without_a_new_upload(stand_in):
    run = pipeline.submit(make_jobs(3))
    run.results(timeout=30)

    run.retry_failed()

    assert all(result.is_success for result in run.results(timeout=30))
    assert (stand_in.counts()["files"], stand_in.counts()["batches"]) == (3, 4)


def test_a_batch_whose_reply_was_lost_is_found_on_any_page(stand_in):
    @contextmanager
    def losing_the_reply():
        yield steps.client()
        raise ConnectionError

    job = Job.objects.get(id=make_jobs(1)[0])
    steps.upload(job, api)
    with pytest.raises(ConnectionError):
        steps.submit(job, losing_the_reply)
    other_file = stand_in.account.upload("other.jsonl", b"")["id"]
    for _ in range(150):
        stand_in.account.create_batch({"input_file_id": other_file})

    again = Job.objects.get()
    steps.submit(again, api)

    assert again.batch_id == job.batch_id
    assert stand_in.counts()["batches"] == 151


def test_a_429_holds_back_every_caller_for_as_long_as_it_says(stand_in, antflow):
    stand_in.meter.be_busy(60)
    with pytest.raises(Snooze), api() as openai:
        openai.batches.list()
    stand_in.meter.be_busy(0)

    with pytest.raises(Snooze), api() as openai:
        openai.batches.list()
    assert stand_in.counts()["calls"] == 1

    antflow.advance(61)
    with api() as openai:
        assert openai.batches.list().data == []


def test_the_site_starts_a_run_and_shows_its_progress(stand_in):
    page = post(**dict.fromkeys(["a", "b", "<i>c"], SAMPLE.read_bytes()))
    pipeline.attach(str(Job.objects.first().run_id)).results(timeout=30)

    text = Client().get(page.request["PATH_INFO"]).text
    assert "2 succeeded and 1 failed, of 3" in text
    assert "fails one batch in 3" in text
    assert "&lt;i&gt;c.jsonl" in text


def test_one_bad_file_starts_nothing():
    page = post(good=SAMPLE.read_bytes(), bad=b"id,prompt\n")

    assert page.status_code == 400
    assert "bad.jsonl, line 1: it is not JSON" in page.text
    assert not Job.objects.exists()


def test_an_unknown_run_is_not_found():
    assert Client().get(f"/batches/{uuid.uuid4()}/").status_code == 404


def test_the_command_prints_where_the_answers_are(stand_in):
    out = io.StringIO()
    call_command("run_batches", SAMPLE, stdout=out)

    assert out.getvalue() == f"{SAMPLE}: {Job.objects.get().folder}\n"


def test_the_command_names_a_missing_file():
    with pytest.raises(CommandError, match=r"Nothing was started.*absent\.jsonl"):
        call_command("run_batches", SAMPLE, "absent.jsonl")
