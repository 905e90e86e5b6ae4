"""The pipeline. Its limits hold over all workers, and over all runs at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery import shared_task
from celery.signals import worker_init
from django.conf import settings
from openai import APIConnectionError, InternalServerError, OpenAI, RateLimitError

from batches import steps
from batches.models import Job
from celery_antflow import (
    Pipeline,
    RateLimit,
    Snooze,
    Stage,
    WaitTimeout,
    concurrency_limit,
    rate_limit,
)

# The stand-in allows 50 in any second. The 9 calls that can be under way (2 + 5 + 2) may reach it
# late and bunched, so leave room for them.
requests = RateLimit("openai-requests", 40, per=1, burst=1)

# A step whose worker died runs again, and so does one that met a passing fault.
step = shared_task(
    acks_late=True,
    reject_on_worker_lost=True,
    autoretry_for=(APIConnectionError, InternalServerError),
    retry_backoff=5,
    retry_jitter=False,
    max_retries=10,
)


@worker_init.connect
def make_client(**_: object) -> None:
    """The first client is slow to make, so make it before the pool forks. It connects later."""
    steps.client()


@contextmanager
def api() -> Iterator[OpenAI]:
    """Wait for a turn to make one request. A long wait is a snooze, which frees the process."""
    try:
        with rate_limit(requests, timeout=2):
            yield steps.client()
    except WaitTimeout as timeout:
        raise Snooze(timeout.retry_after) from None
    except RateLimitError as error:
        seconds = steps.seconds_to_wait(error)
        requests.backoff(seconds)  # every worker holds off, not only this one
        raise Snooze(seconds) from None


@step
def upload(job_id: str) -> str:
    steps.upload(Job.objects.get(id=job_id), api)
    return job_id


@step
def submit(job_id: str) -> str:
    with concurrency_limit():
        steps.submit(Job.objects.get(id=job_id), api)
    return job_id


@step
def poll(job_id: str) -> str:
    with concurrency_limit():
        has_ended = steps.has_ended(Job.objects.get(id=job_id), api)
    if not has_ended:
        raise Snooze(settings.OPENAI_POLL_SECONDS)  # keeps its place in the stage, not its process
    return job_id


@step
def download(job_id: str) -> str:
    return steps.download(Job.objects.get(id=job_id), api)


pipeline = Pipeline(
    name="batches",
    stages=[
        Stage("upload", workers=2, tasks=[upload]),
        Stage("submit_and_poll", workers=500, tasks=[submit, poll], pull=True, call_concurrency=5),
        Stage("download", workers=2, tasks=[download]),
    ],
)
