import uuid
from pathlib import Path

from django.conf import settings
from django.db import models
from django.utils import timezone


class Job(models.Model):
    """One file on its way through the Batch API. Its id is the pipeline's item."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    run_id = models.UUIDField(db_index=True)
    created_at = models.DateTimeField(default=timezone.now)
    position = models.PositiveIntegerField()
    name = models.TextField()
    endpoint = models.TextField()
    input_file_id = models.TextField(blank=True)
    #: Saved before a batch is created, and sent with it, so that the batch can be found again.
    submission = models.TextField(blank=True)
    batch_id = models.TextField(blank=True)
    #: The batch's, as the service last gave it, or `steps.QUEUE_FULL`.
    status = models.TextField(blank=True)
    #: How often the service has refused the batch because the account's queue was full.
    refusals = models.PositiveIntegerField(default=0)
    output_file_id = models.TextField(blank=True)
    error_file_id = models.TextField(blank=True)
    #: How many of the file's requests had an answer at the last download, and how many had none.
    answered = models.PositiveIntegerField(default=0)
    unanswered = models.PositiveIntegerField(default=0)

    class Meta:
        ordering = ("position",)

    @property
    def folder(self) -> Path:
        """Holds input.jsonl, and in the end output.jsonl, errors.jsonl or both."""
        return Path(settings.DATA_DIR, "batches", str(self.id))

    def path(self, kind: str) -> Path:
        return self.folder / f"{kind}.jsonl"

    @property
    def answers_path(self) -> Path:
        """The latest batch's answers alone. output.jsonl has those of all the job's batches."""
        return self.path(f"answers-{self.batch_id}")

    @property
    def is_completed(self) -> bool:
        """Whether the batch ran to its end with answers. Some requests may have been refused."""
        return self.status == "completed" and bool(self.output_file_id)

    @property
    def summary(self) -> str:
        if not self.unanswered:
            return "Answered"
        total = self.answered + self.unanswered
        return f"Partly answered: the service refused {self.unanswered:,} of {total:,} requests"

    @property
    def downloads(self) -> list[str]:
        """Which of "output" and "errors" have been saved."""
        return [kind for kind in ("output", "errors") if self.path(kind).exists()]
