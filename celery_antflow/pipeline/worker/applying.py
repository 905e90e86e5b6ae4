"""Steps that run in the caller's thread: by `apply()`, and in eager mode.

A run's step gets its real chain, so that a task sees and cuts it as on a worker. When Celery goes
on to the next link, that link does not run: `apply_step` returns what is left, as a worker would
report it to the store. The links of `pipeline.s()` have no chain, since Celery applies each itself.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from celery import states, uuid
from celery.exceptions import Ignore
from celery.result import EagerResult, allow_join_result

from celery_antflow.blocks.local_permits import LocalPermits
from celery_antflow.compat.wrapping import wrap_apply
from celery_antflow.limits.needs import Plan
from celery_antflow.pipeline.definition.done import Done
from celery_antflow.pipeline.definition.step import Link, Step
from celery_antflow.pipeline.definition.unpacking import value_in
from celery_antflow.pipeline.worker.callbacks import Subject
from celery_antflow.pipeline.worker.skipping import chain_after_done


@dataclass
class _Applying:
    step: Step
    rest: Sequence[Link] = ()
    subject: Subject | None = None
    #: Of the step's latest try.
    request: Any = None


@dataclass
class _Skipping:
    """The item of a `pipeline.s()` passes the links after `step` and before the number `until`."""

    step: Step
    until: float
    value: Any


_applying: ContextVar[_Applying | None] = ContextVar("antflow_applying", default=None)
_skipping: ContextVar[_Skipping | None] = ContextVar("antflow_skipping", default=None)


def apply_step(links: Sequence[Link], value: Any, subject: Subject) -> tuple[Any, list[Link], bool]:
    """Run the first link. Returns its value, the links to follow, and whether it has skipped."""
    (step, signature), *rest = links
    with _as_current(_Applying(step, rest, subject)) as applying:
        # With an id of its own, the step waits for no batch or debounce, and joins no other call.
        result = signature.apply_async((value,), task_id=uuid())
    request, value = applying.request, result.result
    if isinstance(value, Done):
        value, request.chain = value.value, chain_after_done(signature.app, request, step)
    elif not result.successful():
        raise value if isinstance(value, Exception) else Ignore(f"{signature.task} has no result.")
    kept = {later.number for later in map(Step.of_link, request.chain or ()) if later}
    return value, [link for link in rest if link.step.number in kept], request.antflow_has_skipped


def prepare_request(request: Any, step: Step) -> None:
    if (applying := _applying.get()) and applying.step.header == step.header:
        applying.request, request.antflow_subject = request, applying.subject
        request.chain = [link.signature for link in reversed(applying.rest)] or None


@contextlib.contextmanager
def holding(app: Any, label: str, plan: Plan) -> Iterator[None]:
    hold = LocalPermits(app, plan, label=label, task_id=None, urgent=False, reentrant=True)
    hold.take()
    try:
        yield
    except BaseException:
        hold.give_back(is_failing=True)
        raise
    hold.give_back(is_failing=False)


@functools.cache
def limit_applied_steps() -> None:
    """Make `apply()` of a link, as in `pipeline.s(item).apply()`, take its stage's limits."""
    wrap_apply(_applying_steps)


def _applying_steps(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def apply(self: Any, *args: Any, **options: Any) -> Any:
        if (step := Step.of(options.get("headers"))) is None:
            result = original(self, *args, **options)
            if isinstance(result, EagerResult) and isinstance(result.result, Done):
                return EagerResult(result.id, result.result.value, states.SUCCESS)
            return result

        def run(**changes: Any) -> Any:
            with holding(self.app, step.label, Plan((*step.places[-1:], *step.task_needs))):
                return original(self, *args, **{**options, **changes})

        if not step.in_run:
            return _apply_link(step, run, options)
        if (applying := _applying.get()) and applying.step.header != step.header:
            # A replacement carries the rest of the chain, and its value must come out at the end.
            given, named, *_ = (*args, None, None)
            value = value_in(given or (), named or {}, options["headers"])
            return EagerResult(uuid(), value, states.SUCCESS)
        # `task_eager_propagates` would turn a retry into the item's error, and an eager `replace`
        # waits for its replacement.
        with allow_join_result():
            return run(throw=False)

    return apply


def _apply_link(step: Step, run: Callable[[], Any], options: dict[str, Any]) -> Any:
    """Apply a link of `pipeline.s()`, unless an earlier link has had the item skip it."""
    skipping = _skipping.get()
    _skipping.set(None)
    if not (skipping and skipping.step.number + 1 == step.number):
        with _as_current(_Applying(step)) as applying:
            result = run()
        if isinstance(result.result, Done):
            skipping = _Skipping(step, math.inf, result.result.value)
        elif applying.request and applying.request.antflow_has_skipped:
            skipping = _Skipping(step, step.skips_to, result.result)
        else:
            return result
    if step.number + 1 < skipping.until and not step.is_last:
        _skipping.set(_Skipping(step, skipping.until, skipping.value))
    return EagerResult(options.get("task_id") or uuid(), skipping.value, states.SUCCESS)


@contextlib.contextmanager
def _as_current(applying: _Applying) -> Iterator[_Applying]:
    token = _applying.set(applying)
    try:
        yield applying
    finally:
        _applying.reset(token)
