"""The pipeline. Its limits hold over all workers, and over all runs at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery import current_task, shared_task
from celery.signals import worker_init
from openai import APIError, OpenAI, RateLimitError

from batches import faults, steps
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
from shop.errors import ExplainedError

# The stand-in allows 50 in any second. The 9 calls that can be under way (2 + 5 + 2) may reach it
# late and bunched, so leave room for them.
requests = RateLimit("openai-requests", 40, per=1, burst=1)
# The service creates at most 2,000 batches an hour, and an hour admits the rate plus the burst.
creations = RateLimit("openai-batch-creations", 1800, per=3600, burst=200)

# A step whose worker died runs again.
step = shared_task(acks_late=True, reject_on_worker_lost=True, max_retries=10)


@worker_init.connect
def make_client(**_: object) -> None:
    """The first client is slow to make, so make it before the pool forks. It connects later."""
    steps.client()


@contextmanager
def api(*, creates_batch: bool = False) -> Iterator[OpenAI]:
    """Wait for a turn to make one request. A long wait is a snooze, which frees the process."""
    limits = [requests, creations] if creates_batch else [requests]
    try:
        with rate_limit(*limits, timeout=2):
            yield steps.client()
    except WaitTimeout as timeout:
        raise Snooze(timeout.retry_after) from None
    except APIError as error:
        if not faults.is_temporary(error):
            raise ExplainedError(faults.explanation(error)) from error
        if isinstance(error, RateLimitError):
            seconds = faults.seconds_to_wait(error)
            # Every worker holds off, not only this one. The hourly limit on creating batches can
            # ask for a long wait, which must not stop the polling of those that exist.
            (creations if creates_batch else requests).backoff(seconds)
            raise Snooze(seconds) from None
        seconds = faults.seconds_to_wait(error, default=5 * 2**current_task.request.retries)
        raise current_task.retry(exc=error, countdown=seconds) from None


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
    job = Job.objects.get(id=job_id)
    with concurrency_limit():
        has_ended = steps.has_ended(job, api)
    if not has_ended:
        # The job keeps its place in the stage, and gives up its process.
        raise Snooze(steps.seconds_until_next_poll(job))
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
