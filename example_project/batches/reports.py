"""What the pages say of a run and of its files."""

import uuid
from dataclasses import dataclass, field

from celery.exceptions import TaskRevokedError

from batches import steps
from batches.models import Job
from batches.tasks import pipeline
from celery_antflow import AntflowError, PipelineResult, StoreUnavailable, WaitTimeout
from celery_antflow.pipeline.results import RunStats
from shop.errors import explain


@dataclass
class RunReport:
    #: None if the store no longer has the run. It keeps a finished one for `result_expires`.
    stats: RunStats | None = None
    #: By job id: every file's result once the run is done, and before that the failures.
    results: dict[str, PipelineResult] = field(default_factory=dict)

    @property
    def state(self) -> str:
        if not self.stats:
            return "No longer in Redis"
        if self.stats.cancelled:
            return "Cancelled" if self.stats.is_done else "Being cancelled"
        return "Finished" if self.stats.is_done else "Running"

    @property
    def ended(self) -> int:
        return self.stats.succeeded + self.stats.failed + self.stats.cancelled if self.stats else 0

    def describe(self, job: Job) -> str:
        result = self.results.get(str(job.id))
        if result and isinstance(result.error, TaskRevokedError):
            if job.submission and job.status not in steps.ENDED:
                return "Cancelled here. Its batch was not cancelled, and may still be charged."
            return "Cancelled"
        if result and result.error:
            return f"Failed: {explain(result.error)}"
        if job.is_completed and job.answers_path.exists() and job.answered:
            return job.summary
        if not self.stats:
            return f"Unknown; its batch was last seen {job.status}" if job.status else "Unknown"
        if job.status == steps.QUEUE_FULL:
            return "Waiting for room in the account's queue"
        if job.batch_id:
            return f"Batch {job.status.replace('_', ' ') or 'submitted'}; no answers yet"
        return "Not submitted yet"


def read_run(run_id: uuid.UUID, *, with_results: bool = False) -> RunReport:
    """Raises `StoreUnavailable` if Redis is away."""
    try:
        run = pipeline.attach(str(run_id))
        report = RunReport(run.stats())
    except StoreUnavailable:
        raise
    except AntflowError:
        return RunReport()
    if with_results:
        try:
            results = run.results(timeout=0)
        except WaitTimeout:
            results = run.failures()
        report.results = {result.item: result for result in results}
    return report
