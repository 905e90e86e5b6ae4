"""What `celery antflow` does, as functions. Each takes `app=`, by default Celery's current app."""

from celery_antflow.monitor.cancelling import cancel
from celery_antflow.monitor.checks import doctor
from celery_antflow.monitor.exporter import metrics
from celery_antflow.monitor.runs import runs
from celery_antflow.monitor.seeing import limits
from celery_antflow.monitor.seeing import list_calls as list  # noqa: A004 - as the subcommand
from celery_antflow.monitor.sending import execute
from celery_antflow.monitor.steering import pause, purge, reset_limit, resume, set_limit
from celery_antflow.monitor.watching import events, top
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
    "reset_limit",
    "resume",
    "runs",
    "set_limit",
    "top",
    "why",
]
