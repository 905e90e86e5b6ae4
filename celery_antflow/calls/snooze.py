"""Stored pickles name this path."""

from celery_antflow.tasks.snooze import Snooze

__all__ = ["Snooze"]
