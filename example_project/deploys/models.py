"""The log that the tasks keep of their own work."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.db import models
from django.utils import timezone

from shop.errors import explain


class Outcome(models.TextChoices):
    DONE = "done"
    FAILED = "failed"
    REVOKED = "revoked"
    TERMINATED = "terminated"
    UNKNOWN = "unknown"


class Work(models.Model):
    """One call of a task. Its id is the task's id too."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    environment = models.SlugField()
    requested_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    worker = models.TextField(blank=True)
    outcome = models.CharField(max_length=10, choices=Outcome, blank=True)
    error = models.TextField(blank=True)

    class Meta:
        abstract = True

    @property
    def may_change(self) -> bool:
        """Work that seemed lost is looked up for a while longer: its result may have been late."""
        if self.finished_at is None:
            return True
        is_recent = timezone.now() - self.finished_at < timedelta(minutes=5)
        return self.outcome == Outcome.UNKNOWN and bool(is_recent)

    @contextmanager
    def logged(self, worker: str | None) -> Iterator[None]:
        """Record when the block starts, and whether it returns or raises an error.

        A process that is terminated or killed records no ending. `orders.describe` finds that out.
        """
        self.started_at, self.worker = timezone.now(), worker or ""
        self.finished_at, self.outcome, self.error = None, "", ""
        self.save()
        try:
            yield
        except Exception as error:
            self._end(Outcome.FAILED, explain(error))
            raise
        self._end(Outcome.DONE)

    def _end(self, outcome: Outcome, error: str = "") -> None:
        self.finished_at, self.outcome, self.error = timezone.now(), outcome, error
        self.save()


class Deployment(Work):
    version = models.CharField(max_length=40)
    checksum = models.CharField(max_length=64, blank=True)

    @classmethod
    def of_call(cls, task_id: str, environment: str, version: str) -> "Deployment":
        """The sender and the task both ask for the row, and the first of them makes it."""
        fields = {"environment": environment, "version": version}
        deployment: Deployment = cls.objects.get_or_create(id=task_id, defaults=fields)[0]
        return deployment


class HealthCheck(Work):
    #: The version that it found live; blank before the first deploy.
    version = models.CharField(max_length=40, blank=True)
