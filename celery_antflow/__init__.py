"""Concurrency control for Celery."""

from celery_antflow.calls.blocks import call_rate_has_capacity, concurrency_limit, mutex, rate_limit
from celery_antflow.calls.limits import RateLimit, Semaphore
from celery_antflow.calls.running import current_permit
from celery_antflow.calls.snooze import Snooze
from celery_antflow.errors import (
    AntflowError,
    CallDropped,
    ConfigurationError,
    LeaseLost,
    StoreUnavailable,
    WaitTimeout,
)
from celery_antflow.permit import Permit
from celery_antflow.tasks.decorator import limited_task

__all__ = [
    "AntflowError",
    "CallDropped",
    "ConfigurationError",
    "LeaseLost",
    "Permit",
    "RateLimit",
    "Semaphore",
    "Snooze",
    "StoreUnavailable",
    "WaitTimeout",
    "call_rate_has_capacity",
    "concurrency_limit",
    "current_permit",
    "limited_task",
    "mutex",
    "rate_limit",
]
