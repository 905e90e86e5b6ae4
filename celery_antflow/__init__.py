"""Concurrency control for Celery."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from celery_antflow import context, control
    from celery_antflow.aio.client.results import aget
    from celery_antflow.aio.lifespan import lifespan
    from celery_antflow.aio.pool.pool import AsyncioPool
    from celery_antflow.blocks.contexts import (
        call_rate_has_capacity,
        concurrency_limit,
        mutex,
        rate_limit,
    )
    from celery_antflow.blocks.shared_limiter import SharedLimiter
    from celery_antflow.errors import (
        AntflowError,
        CallDropped,
        ConfigurationError,
        LeaseLost,
        StoreUnavailable,
        TooManyDeliveries,
        WaitTimeout,
    )
    from celery_antflow.installation import install
    from celery_antflow.limits.batching import Batch
    from celery_antflow.limits.fairness import Fair
    from celery_antflow.limits.merging import Debounce, Unique
    from celery_antflow.limits.shared import RateLimit, Semaphore
    from celery_antflow.monitor.diagnosis import Finding
    from celery_antflow.monitor.queries import astatus, status
    from celery_antflow.monitor.queues import QueueStatus
    from celery_antflow.monitor.runs import RunReport
    from celery_antflow.monitor.views import CallStatus, LimitStatus
    from celery_antflow.monitor.why import Explanation
    from celery_antflow.permit import Permit
    from celery_antflow.pipeline.client.run import Run
    from celery_antflow.pipeline.definition.done import Done
    from celery_antflow.pipeline.definition.stage import Stage
    from celery_antflow.pipeline.executor import AsyncExecutor, WaitStrategy
    from celery_antflow.pipeline.pipeline import Pipeline
    from celery_antflow.pipeline.results import PipelineResult, RunStats, StageStats
    from celery_antflow.running import current_permit
    from celery_antflow.signals import task_blocked
    from celery_antflow.tasks.decorator import limited_task
    from celery_antflow.tasks.snooze import Snooze
    from celery_antflow.tasks.types import AsyncLimitedTask, LimitedTask

__all__ = [
    "AntflowError",
    "AsyncExecutor",
    "AsyncLimitedTask",
    "AsyncioPool",
    "Batch",
    "CallDropped",
    "CallStatus",
    "ConfigurationError",
    "Debounce",
    "Done",
    "Explanation",
    "Fair",
    "Finding",
    "LeaseLost",
    "LimitStatus",
    "LimitedTask",
    "Permit",
    "Pipeline",
    "PipelineResult",
    "QueueStatus",
    "RateLimit",
    "Run",
    "RunReport",
    "RunStats",
    "Semaphore",
    "SharedLimiter",
    "Snooze",
    "Stage",
    "StageStats",
    "StoreUnavailable",
    "TooManyDeliveries",
    "Unique",
    "WaitStrategy",
    "WaitTimeout",
    "aget",
    "astatus",
    "call_rate_has_capacity",
    "concurrency_limit",
    "context",
    "control",
    "current_permit",
    "install",
    "lifespan",
    "limited_task",
    "mutex",
    "rate_limit",
    "status",
    "task_blocked",
]

# pytest imports this package for its plug-in in every project, so names load at their first use.
_MODULES = {
    "aio.client.results": ("aget",),
    "aio.lifespan": ("lifespan",),
    "aio.pool.pool": ("AsyncioPool",),
    "blocks.contexts": ("call_rate_has_capacity", "concurrency_limit", "mutex", "rate_limit"),
    "blocks.shared_limiter": ("SharedLimiter",),
    "errors": (
        "AntflowError",
        "CallDropped",
        "ConfigurationError",
        "LeaseLost",
        "StoreUnavailable",
        "TooManyDeliveries",
        "WaitTimeout",
    ),
    "installation": ("install",),
    "limits.batching": ("Batch",),
    "limits.fairness": ("Fair",),
    "limits.merging": ("Debounce", "Unique"),
    "limits.shared": ("RateLimit", "Semaphore"),
    "monitor.diagnosis": ("Finding",),
    "monitor.queries": ("astatus", "status"),
    "monitor.queues": ("QueueStatus",),
    "monitor.runs": ("RunReport",),
    "monitor.views": ("CallStatus", "LimitStatus"),
    "monitor.why": ("Explanation",),
    "permit": ("Permit",),
    "pipeline.client.run": ("Run",),
    "pipeline.definition.done": ("Done",),
    "pipeline.definition.stage": ("Stage",),
    "pipeline.executor": ("AsyncExecutor", "WaitStrategy"),
    "pipeline.pipeline": ("Pipeline",),
    "pipeline.results": ("PipelineResult", "RunStats", "StageStats"),
    "running": ("current_permit",),
    "signals": ("task_blocked",),
    "tasks.decorator": ("limited_task",),
    "tasks.snooze": ("Snooze",),
    "tasks.types": ("AsyncLimitedTask", "LimitedTask"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("context", "control"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
