"""The four steps of a job, with no Celery and no limits in them. Each is safe to run again."""

import functools
import json
import uuid
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, cast

from django.conf import settings
from openai import DefaultHttpxClient, OpenAI, omit

from batches.models import Job
from shop.errors import ExplainedError

ENDED = ("completed", "failed", "expired", "cancelled")
#: A job's status while it waits to be submitted again.
QUEUE_FULL = "queue_full"
#: A file that is larger than the whole queue is refused for ever. With the real service's waits,
#: this many refusals take two days, which is twice as long as any batch stays in the queue.
MOST_REFUSALS = 100


class Api(Protocol):
    """Entered once for each request, which is where the caller applies its limits."""

    def __call__(self, *, creates_batch: bool = False) -> AbstractContextManager[OpenAI]: ...


class BatchFailedError(ExplainedError):
    """The service ended a batch without completing it."""


@functools.cache
def client() -> OpenAI:
    """This process's client. Its own retries are off, since they would get round the limits."""
    is_local = settings.OPENAI_BASE_URL.startswith("http://127.0.0.1:")
    return OpenAI(
        base_url=settings.OPENAI_BASE_URL,
        api_key=settings.OPENAI_API_KEY,
        max_retries=0,
        http_client=DefaultHttpxClient(trust_env=not is_local),  # no proxy for loopback
    )


def upload(job: Job, api: Api) -> None:
    if job.input_file_id:
        return
    content = b"".join(_unanswered(job, _answers(job)))
    with api() as openai:
        job.input_file_id = openai.files.create(file=("input.jsonl", content), purpose="batch").id
    job.save()


def _unanswered(job: Job, answers: list[bytes]) -> list[bytes]:
    answered = {json.loads(line)["custom_id"] for line in answers}
    requests = _lines(job.path("input"))
    return [line for line in requests if json.loads(line)["custom_id"] not in answered]


def _answers(job: Job) -> list[bytes]:
    return [line for path in sorted(job.folder.glob("answers-*.jsonl")) for line in _lines(path)]


def _lines(path: Path) -> list[bytes]:
    return [line + b"\n" for line in path.read_bytes().splitlines() if line]


def submit(job: Job, api: Api) -> None:
    """Create the job's batch, unless a try that was cut short has created it already."""
    if job.status in ENDED and not job.is_completed:  # a failed job is being retried
        if job.answers_path.exists():  # those are paid for, so only the other requests go again
            job.input_file_id = ""
        job.submission = job.batch_id = job.status = ""
        job.refusals = 0
    upload(job, api)
    if job.submission and not job.batch_id:
        job.batch_id = _find_batch(job.submission, api)
    if not job.batch_id:
        with api(creates_batch=True) as openai:
            job.submission = job.submission or uuid.uuid4().hex
            job.save()
            job.batch_id = openai.batches.create(
                input_file_id=job.input_file_id,
                endpoint=cast(Any, job.endpoint),  # checked when the file was read
                completion_window="24h",
                metadata={"submission": job.submission},
            ).id
    job.save()


def _find_batch(submission: str, api: Api) -> str:
    after = None
    while True:
        with api() as openai:
            page = openai.batches.list(limit=100, after=after or omit)
        for batch in page.data:
            if (batch.metadata or {}).get("submission") == submission:
                return batch.id
        if not page.has_next_page():
            return ""
        after = page.data[-1].id


def has_ended(job: Job, api: Api) -> bool:
    """Ask once after the batch. Raises if it ended without being completed.

    The service accepts a batch for which the account's queue has no room, and then fails it free
    of charge. Such a job has not ended: the next call of this function submits it again.
    """
    if not job.batch_id:
        submit(job, api)
    with api() as openai:
        batch = openai.batches.retrieve(job.batch_id)
    errors = (batch.errors.data or []) if batch.errors else []
    is_queue_full = any(error.code == "token_limit_exceeded" for error in errors)
    job.status = batch.status
    job.output_file_id, job.error_file_id = batch.output_file_id or "", batch.error_file_id or ""
    if is_queue_full and job.refusals < MOST_REFUSALS:
        job.submission, job.batch_id, job.status = "", "", QUEUE_FULL
        job.refusals += 1
    job.save()
    if job.status in ENDED and not job.is_completed:
        # It fails here, since a retry starts at the stage that failed, and must submit again.
        download(job, api)
        if job.answered and not job.unanswered:
            job.status = "completed"
            job.save()
            return True
        tally = f"{job.answered:,} of {job.answered + job.unanswered:,} requests were answered."
        reason = errors[0].message if errors else tally
        if is_queue_full:
            reason = f"{reason} The file may be larger than the whole queue; split it."
        elif errors and errors[0].line:
            reason = f"line {errors[0].line}: {reason}"
        raise BatchFailedError(f"Batch {job.status}: {reason}")
    return job.status in ENDED


def seconds_until_next_poll(job: Job) -> float:
    """Each refusal doubles the wait for room in the queue, up to 60 times the usual wait."""
    factor = min(2**job.refusals, 60) if job.status == QUEUE_FULL else 1
    return float(settings.OPENAI_POLL_SECONDS * factor)


def download(job: Job, api: Api) -> str:
    """Save the answers, and return their folder. An expired batch may have some, all paid for."""
    if job.output_file_id:
        with api() as openai:
            _save(job.answers_path, openai.files.content(job.output_file_id).content)
    answers = _answers(job)
    if job.output_file_id:
        _save(job.path("output"), b"".join(answers))
    if job.error_file_id:
        with api() as openai:
            _save(job.path("errors"), openai.files.content(job.error_file_id).content)
    else:
        job.path("errors").unlink(missing_ok=True)  # those of an earlier batch
    job.answered, job.unanswered = len(answers), len(_unanswered(job, answers))
    job.save()
    return str(job.folder)


def _save(path: Path, content: bytes) -> None:
    """The file is renamed once it is whole, so that the site never offers half of one."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.replace(path)
