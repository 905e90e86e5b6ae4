import io
import json
import re
import uuid
from contextlib import contextmanager, suppress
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
from batches.tasks import api, creations, pipeline
from celery_antflow import Snooze, WaitTimeout, rate_limit
from stand_in.account import Account
from stand_in.meter import BATCHES_PER_HOUR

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
    def losing_the_reply(**_):
        yield steps.client()
        raise ConnectionError

    job = Job.objects.get(id=make_jobs(1)[0])
    steps.upload(job, api)
    with pytest.raises(ConnectionError):
        steps.submit(job, losing_the_reply)
    other_file = stand_in.account.upload("other.jsonl", b"")["id"]
    for _ in range(150):
        stand_in.account.create_batch({"input_file_id": other_file, "endpoint": job.endpoint})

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


def test_a_429_on_creating_a_batch_holds_back_only_the_creating(stand_in):
    job = Job.objects.get(id=make_jobs(1)[0])
    steps.upload(job, api)
    stand_in.meter.be_busy(1800)
    with pytest.raises(Snooze):
        steps.submit(job, api)
    stand_in.meter.be_busy(0)

    with api() as openai:
        assert openai.batches.list().data == []
    with pytest.raises(Snooze) as snooze:
        steps.submit(job, api)
    assert snooze.value.seconds > 1700
    assert stand_in.counts()["batches"] == 0


def test_no_more_batches_are_created_in_an_hour_than_the_service_allows(antflow):
    def use_up_the_budget():
        count = 0
        with suppress(WaitTimeout):
            while True:
                with rate_limit(creations.cost(10), timeout=0):
                    count += 10
        return count

    created = use_up_the_budget()
    for _ in range(12):
        antflow.advance(300)
        created += use_up_the_budget()

    assert 0.95 * BATCHES_PER_HOUR < created <= BATCHES_PER_HOUR


def test_a_batch_that_meets_a_full_queue_is_submitted_again(stand_in):
    stand_in.account = Account(batch_seconds=600, fail_every=0, queue_tokens=200)
    first, second = (Job.objects.get(id=job_id) for job_id in make_jobs(2))
    for job in first, second:
        steps.upload(job, api)
        steps.submit(job, api)

    waits = []
    for _ in range(2):
        assert not steps.has_ended(second, api)
        waits.append(steps.seconds_until_next_poll(second) / settings.OPENAI_POLL_SECONDS)
    assert waits == [2, 4]
    assert stand_in.counts()["batches_queued"] == 1

    stand_in.account._queued.clear()  # as when the first batch ends
    assert not steps.has_ended(second, api)
    assert (Job.objects.get(id=second.id).status, stand_in.counts()["files"]) == ("in_progress", 2)


def test_a_file_that_is_larger_than_the_whole_queue_fails_in_the_end(stand_in, monkeypatch):
    stand_in.account = Account(batch_seconds=0, fail_every=0, queue_tokens=10)
    monkeypatch.setattr(steps, "MOST_REFUSALS", 2)

    [result] = pipeline.run(make_jobs(1))

    assert "may be larger than the whole queue; split it" in str(result.error)
    assert stand_in.counts()["batches"] == 3


@pytest.mark.parametrize(("status", "is_tried_again"), [(408, True), (409, True), (403, False)])
def test_only_an_error_that_passes_is_tried_again(stand_in, status, is_tried_again):
    stand_in.meter.fail_next(status)

    [result] = pipeline.run(make_jobs(1))

    assert result.is_success == is_tried_again


def test_the_site_lists_a_run_and_serves_its_answers(stand_in):
    run_page = post(reviews=SAMPLE.read_bytes())

    [link] = re.findall(r'href="(/batches/files/.*?)"', run_page.text)
    answers = Client().get(link)
    assert answers["Content-Disposition"] == 'attachment; filename="reviews-output.jsonl"'
    assert answers.getvalue() == Job.objects.get().path("output").read_bytes()
    assert f'href="{run_page.request["PATH_INFO"]}"' in Client().get("/batches/").text
    for kind in ("errors", "input"):
        assert Client().get(link.replace("output", kind)).status_code == 404


def test_answers_outlast_the_run_in_redis():
    job = Job.objects.get(id=make_jobs(1)[0])
    job.path("output").write_text("{}")

    page = Client().get(f"/batches/{job.run_id}/").text

    assert "No longer in Redis" in page
    assert f"/batches/files/{job.id}/output.jsonl" in page


def test_the_site_starts_a_run_and_shows_its_progress(stand_in):
    page = post(**dict.fromkeys(["a", "b", "<i>c"], SAMPLE.read_bytes()))
    pipeline.attach(str(Job.objects.first().run_id)).results(timeout=30)

    text = Client().get(page.request["PATH_INFO"]).text
    assert "2 succeeded, 1 failed and 0 cancelled, of 3" in text
    assert "fails one batch in 3" in text
    assert "&lt;i&gt;c.jsonl" in text


def test_a_form_that_is_sent_twice_pays_once_and_other_files_are_another_run(stand_in):
    [token] = re.findall(r'name="token" value="(.*?)"', Client().get("/batches/").text)

    def start(content):
        form = {"files": SimpleUploadedFile("a.jsonl", content), "token": token}
        return Client().post("/batches/", form).url

    sample = SAMPLE.read_bytes()
    pages = [start(sample), start(sample), start(sample.splitlines()[0])]

    assert pages[0] == pages[1] != pages[2]
    assert (Job.objects.count(), stand_in.counts()["batches"]) == (2, 2)


def test_a_run_from_before_a_reset_of_the_counts_can_be_retried(stand_in):
    run = pipeline.submit(make_jobs(3))
    run.results(timeout=30)
    stand_in.reset()

    assert run.retry_failed() == 1
    assert all(result.is_success for result in run.results(timeout=30))


def test_an_unexpected_error_shows_no_class_and_no_path(stand_in, monkeypatch):
    monkeypatch.setattr(steps, "download", lambda job, _: job.path("absent").read_bytes())

    page = post(reviews=SAMPLE.read_bytes()).text

    assert "Failed: Something unexpected went wrong." in page
    assert "absent" not in page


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

    assert out.getvalue() == f"{SAMPLE}: Answered; see {Job.objects.get().folder}\n"


def test_the_command_names_a_missing_file():
    with pytest.raises(CommandError, match=r"Nothing was started.*absent\.jsonl"):
        call_command("run_batches", SAMPLE, "absent.jsonl")
