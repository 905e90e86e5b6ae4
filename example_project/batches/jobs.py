import uuid
from collections.abc import Iterable

from batches.jsonl import RequestFile
from batches.models import Job


def create_jobs(files: Iterable[RequestFile], run_id: uuid.UUID) -> list[str]:
    """Keep a copy of each file where the workers can read it, and return the jobs' ids."""
    jobs = []
    for position, file in enumerate(files):
        job = Job(run_id=run_id, position=position, name=file.name, endpoint=file.endpoint)
        job.folder.mkdir(parents=True)
        (job.folder / "input.jsonl").write_bytes(file.content)
        jobs.append(job)
    return [str(job.id) for job in Job.objects.bulk_create(jobs)]
