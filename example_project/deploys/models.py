"""The log that the tasks keep of their own work."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import models
from django.utils import timezone


class Work(models.Model):
    """One call of a task. Its id is the task's id too."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    environment = models.SlugField()
    requested_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    worker = models.TextField(blank=True)
    error = models.TextField(blank=True)

    class Meta:
        abstract = True

    @contextmanager
    def logged(self, worker: str | None) -> Iterator[None]:
        """Record when the block starts and ends, and how."""
        self.started_at, self.worker = timezone.now(), worker or ""
        self.save()
        try:
            yield
        except Exception as error:
            self.error = str(error)
            raise
        finally:
            self.finished_at = timezone.now()
            self.save()


class Deployment(Work):
    version = models.CharField(max_length=40)
    checksum = models.CharField(max_length=64, blank=True)


class HealthCheck(Work):
    #: The version that it found live; blank before the first deploy.
    version = models.CharField(max_length=40, blank=True)
