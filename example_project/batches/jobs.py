import hashlib
import uuid
from collections.abc import Iterable, Sequence

from django.db import transaction

from batches.jsonl import RequestFile
from batches.models import Job
from batches.tasks import pipeline
from celery_antflow import Run
from shop.redis_check import check_redis


@transaction.atomic
def create_jobs(files: Iterable[RequestFile], run_id: uuid.UUID) -> list[str]:
    """Keep a copy of each file where the workers can read it, and return the jobs' ids."""
    job_ids = []
    for position, file in enumerate(files):
        fields = {"run_id": run_id, "position": position, "name": file.name}
        job, is_new = Job.objects.get_or_create(
            id=uuid.uuid5(run_id, str(position)), defaults={**fields, "endpoint": file.endpoint}
        )
        if is_new:
            job.folder.mkdir(parents=True, exist_ok=True)
            job.path("input").write_bytes(file.content)
        job_ids.append(str(job.id))
    return job_ids


def start_run(files: Sequence[RequestFile], token: uuid.UUID | None = None) -> Run:
    """Start a run that goes on without this process. Raises `StoreUnavailable` if Redis is away.

    The same files with the same token have the same run id, so they are paid for once.
    """
    check_redis()
    contents = "".join(hashlib.sha256(file.content).hexdigest() for file in files)
    run_id = uuid.uuid5(token or uuid.uuid4(), contents)
    return pipeline.submit(create_jobs(files, run_id), run_id=str(run_id))
