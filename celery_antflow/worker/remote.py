"""Remote control: the worker's cap, and revokes that reach calls waiting in the store."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from celery.worker.control import control_command, inspect_command, nok, ok
from kombu.utils.functional import maybe_list

from celery_antflow.compat.control import after_command
from celery_antflow.send.calls import stamp_tags, task_tag

_NOT_INSTALLED = "This worker's app lacks celery_antflow.install(app)."


def _step(state: Any) -> Any:
    return getattr(state.consumer, "antflow", None)


def antflow(state: Any) -> Any:
    """Show the worker's cap on concurrent executions, and its use."""
    step = _step(state)
    return step.info(state.consumer)["antflow"] if step else nok(_NOT_INSTALLED)


def max_concurrent_executions(state: Any, n: Any = None) -> Any:
    """Change the cap on all tasks running on the worker, until it restarts."""
    if not (step := _step(state)):
        return nok(_NOT_INSTALLED)
    if type(n) is not int or n < 1:
        return nok(f"max_concurrent_executions must be a whole number, 1 or more, not {n!r}.")
    step.gate.slots.cap = n
    step.gate.driver.wake()
    return ok(f"max_concurrent_executions is now {n}")


def _task_tags(task_id: Any, **_: Any) -> Iterable[str]:
    return [task_tag(each) for each in maybe_list(task_id) or ()]


def _stamp_tags(headers: Any, **_: Any) -> Iterable[str]:
    if isinstance(headers, list):
        headers = dict(header.split("=")[:2] for header in headers)
    return stamp_tags(headers)


def _no_tags(**_: Any) -> Iterable[str]:
    return ()


def _extend(name: str, find_tags: Callable[..., Iterable[str]]) -> None:
    def tell_gate(state: Any, **arguments: Any) -> None:
        if step := _step(state):
            step.gate.outbox.revoked_tags.extend(find_tags(**arguments))
            step.gate.driver.wake()

    after_command(name, tell_gate)


@functools.cache
def register_commands() -> None:
    inspect_command()(antflow)
    control_command(args=[("n", int)], signature="<N>")(max_concurrent_executions)
    _extend("revoke", _task_tags)
    _extend("terminate", _task_tags)
    _extend("revoke_by_stamped_headers", _stamp_tags)
    # These can let more calls start, so the gate must look.
    _extend("rate_limit", _no_tags)
    _extend("pool_grow", _no_tags)
    _extend("autoscale", _no_tags)
