"""What `celery antflow` does, as functions. Each takes `app=`, by default Celery's current app."""

from celery_antflow.monitor.actions import pause, purge, reset_limit, resume, set_limit
from celery_antflow.monitor.cancellation import cancel
from celery_antflow.monitor.diagnosis import doctor
from celery_antflow.monitor.exporter import metrics
from celery_antflow.monitor.live import events, top
from celery_antflow.monitor.queries import limits
from celery_antflow.monitor.queries import list_calls as list  # noqa: A004 - as the subcommand
from celery_antflow.monitor.queues import queues
from celery_antflow.monitor.resending import retry_failed
from celery_antflow.monitor.runs import runs
from celery_antflow.monitor.submission import execute
from celery_antflow.monitor.why import why

__all__ = [
    "cancel",
    "doctor",
    "events",
    "execute",
    "limits",
    "list",
    "metrics",
    "pause",
    "purge",
    "queues",
    "reset_limit",
    "resume",
    "retry_failed",
    "runs",
    "set_limit",
    "top",
    "why",
]
