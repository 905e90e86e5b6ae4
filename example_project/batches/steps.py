"""The four steps of a job, with no Celery and no limits in them. Each is safe to run again."""

import functools
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager

from django.conf import settings
from openai import DefaultHttpxClient, OpenAI, RateLimitError, omit

from batches.models import Job

#: Entered once for each request, which is where the caller applies its limits.
Api = Callable[[], AbstractContextManager[OpenAI]]

ENDED = ("completed", "failed", "expired", "cancelled")


class BatchFailedError(Exception):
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


def seconds_to_wait(error: RateLimitError) -> float:
    """Return a 429's Retry-After. One that says the account is out of credit is raised again."""
    if error.code == "insufficient_quota":
        raise error
    try:
        return float(error.response.headers["retry-after"])
    except (KeyError, ValueError):
        return 5.0


def upload(job: Job, api: Api) -> None:
    if job.input_file_id:
        return
    with (job.folder / "input.jsonl").open("rb") as file, api() as openai:
        job.input_file_id = openai.files.create(file=file, purpose="batch").id
    job.save()


def submit(job: Job, api: Api) -> None:
    """Create the job's batch, unless a try that was cut short has created it already."""
    if job.status in ENDED and job.status != "completed":  # a failed job is being retried
        job.submission = job.batch_id = job.status = ""
    if job.submission and not job.batch_id:
        job.batch_id = _find_batch(job.submission, api)
    if not job.batch_id:
        with api() as openai:
            job.submission = job.submission or uuid.uuid4().hex
            job.save()
            job.batch_id = openai.batches.create(
                input_file_id=job.input_file_id,
                endpoint=job.endpoint,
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
    """Ask once after the batch. Raises if it ended with nothing to download."""
    with api() as openai:
        batch = openai.batches.retrieve(job.batch_id)
    job.status = batch.status
    job.output_file_id, job.error_file_id = batch.output_file_id or "", batch.error_file_id or ""
    job.save()
    if batch.status in ENDED and not (job.output_file_id or job.error_file_id):
        reasons = [error.message for error in (batch.errors and batch.errors.data) or []]
        raise BatchFailedError(f"Batch {batch.status}: {reasons[0] if reasons else 'no output.'}")
    return batch.status in ENDED


def download(job: Job, api: Api) -> str:
    """Save the answers, and return their folder. An expired batch may have some, all paid for."""
    for name, file_id in ("output.jsonl", job.output_file_id), ("errors.jsonl", job.error_file_id):
        if file_id:
            with api() as openai:
                openai.files.content(file_id).write_to_file(job.folder / name)
    if job.status != "completed":
        raise BatchFailedError(f"Batch {job.status}: what it had answered is in {job.folder}.")
    if not job.output_file_id:
        raise BatchFailedError(f"Every request failed: see {job.folder / 'errors.jsonl'}.")
    return str(job.folder)
