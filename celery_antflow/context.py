"""The limits that a task takes around one request, under the module name that AntFlow has."""

from celery_antflow.blocks.contexts import call_rate_has_capacity, concurrency_limit, rate_limit

__all__ = ["call_rate_has_capacity", "concurrency_limit", "rate_limit"]
