"""What `celery antflow` does, as functions. Each takes `app=`, by default Celery's current app."""

from celery_antflow.monitor.seeing import limits
from celery_antflow.monitor.seeing import list_calls as list  # noqa: A004 - as the subcommand
from celery_antflow.monitor.steering import pause, purge, reset_limit, resume, set_limit

__all__ = ["limits", "list", "pause", "purge", "reset_limit", "resume", "set_limit"]
