"""Stored pickles name this path."""

from celery_antflow.limits.shared import RateLimit, Semaphore

__all__ = ["RateLimit", "Semaphore"]
