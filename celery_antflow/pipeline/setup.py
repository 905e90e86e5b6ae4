"""What `install` adds for pipelines."""

from __future__ import annotations

from typing import Any

from celery_antflow.pipeline.definition.signatures import register_functions
from celery_antflow.pipeline.definition.step import PASS_TASK, own_task
from celery_antflow.pipeline.step_calls import amend_record
from celery_antflow.pipeline.worker import callbacks, skipping, splitting
from celery_antflow.pipeline.worker.applying import limit_applied_steps
from celery_antflow.pipeline.worker.backend import skip_intermediate_results
from celery_antflow.pipeline.worker.pool_hint import hint_at_asyncio_pool
from celery_antflow.pipeline.worker.successors import hand_over_steps
from celery_antflow.worker import hooks

# An app's own time limits are meant for its code, and storing 100,000 parts takes about a minute.
_LONG = {"time_limit": 3600, "soft_time_limit": 3600}
_OWN_TASKS: dict[str, tuple[Any, dict[str, Any]]] = {
    own_task("split"): (splitting.split, _LONG),
    own_task("join"): (splitting.join, _LONG),
    own_task("skip_if"): (callbacks.skip_if, {}),
    own_task("on_success"): (callbacks.on_success, {}),
    own_task("on_failure"): (callbacks.on_failure, {}),
    PASS_TASK: (skipping.pass_on, {"bind": False, "ignore_result": False}),
}
# Each may run again after a crash, whatever the app's own tasks do.
_COMMON = {
    "bind": True,
    "ignore_result": True,
    "acks_late": True,
    "reject_on_worker_lost": True,
    "retry_on_worker_lost": False,
}


def install_pipeline_support(app: Any) -> None:
    hand_over_steps()
    skip_intermediate_results()
    limit_applied_steps()
    if amend_record not in hooks.before_enter:
        hooks.before_enter.append(amend_record)
        hooks.before_start.append(hint_at_asyncio_pool)
    # `shared_task` would not do: Celery's test fixtures forget such tasks between two tests.
    for name, (function, options) in _OWN_TASKS.items():
        app.task(name=name, shared=False, **{**_COMMON, **options})(function)
    if app.finalized:
        register_functions(app)
    elif app.on_after_finalize:  # A spawned process's app has none yet, and imports its own stages.
        app.on_after_finalize.connect(register_functions)
