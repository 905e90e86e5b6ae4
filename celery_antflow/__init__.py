"""Concurrency control for Celery."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from celery_antflow import context, control
    from celery_antflow.aio.pool.pool import AsyncioPool
    from celery_antflow.blocks.contexts import (
        call_rate_has_capacity,
        concurrency_limit,
        mutex,
        rate_limit,
    )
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
    from celery_antflow.limits.fairness import Fair
    from celery_antflow.limits.merging import Debounce, Unique
    from celery_antflow.limits.shared import RateLimit, Semaphore
    from celery_antflow.monitor.queries import status
    from celery_antflow.permit import Permit
    from celery_antflow.pipeline.client.run import Run
    from celery_antflow.pipeline.definition.stage import Stage
    from celery_antflow.pipeline.executor import AsyncExecutor
    from celery_antflow.pipeline.pipeline import Pipeline
    from celery_antflow.pipeline.results import PipelineResult
    from celery_antflow.running import current_permit
    from celery_antflow.signals import task_blocked
    from celery_antflow.tasks.decorator import limited_task
    from celery_antflow.tasks.snooze import Snooze

__all__ = [
    "AntflowError",
    "AsyncExecutor",
    "AsyncioPool",
    "CallDropped",
    "ConfigurationError",
    "Debounce",
    "Fair",
    "LeaseLost",
    "Permit",
    "Pipeline",
    "PipelineResult",
    "RateLimit",
    "Run",
    "Semaphore",
    "Snooze",
    "Stage",
    "StoreUnavailable",
    "TooManyDeliveries",
    "Unique",
    "WaitTimeout",
    "call_rate_has_capacity",
    "concurrency_limit",
    "context",
    "control",
    "current_permit",
    "install",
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
    "blocks.shared_limiter": ("SharedLimiter",),
    "limits.batching": ("Batch",),
    "pipeline.definition.done": ("Done",),
    "blocks.contexts": ("call_rate_has_capacity", "concurrency_limit", "mutex", "rate_limit"),
    "limits.shared": ("RateLimit", "Semaphore"),
    "running": ("current_permit",),
    "tasks.snooze": ("Snooze",),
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
    "limits.fairness": ("Fair",),
    "limits.merging": ("Debounce", "Unique"),
    "monitor.queries": ("astatus", "status"),
    "permit": ("Permit",),
    "pipeline.executor": ("AsyncExecutor", "WaitStrategy"),
    "pipeline.pipeline": ("Pipeline",),
    "pipeline.results": ("PipelineResult",),
    "pipeline.client.run": ("Run",),
    "pipeline.definition.stage": ("Stage",),
    "signals": ("task_blocked",),
    "tasks.decorator": ("limited_task",),
    "aio.pool.pool": ("AsyncioPool",),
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
