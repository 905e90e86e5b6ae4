"""`unique`, `debounce`, `ordered` and `batch` in eager mode, where a sender runs its own calls.

Sends can still meet there: one comes from the running task or from another thread, or a call waits
for the clock of the `antflow` fixture. Without that fixture nothing waits for time to pass, just as
eager mode ignores a countdown. Every limit is still taken in the store.

One table of cases, in `tests/workers/sending/test_policies.py`, holds these rules to the store's.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from celery import states
from celery.exceptions import TaskRevokedError
from celery.result import EagerResult, denied_join_result

from celery_antflow.apps import store_for
from celery_antflow.limits.merging import Debounce, Unique
from celery_antflow.limits.needs import Plan, summed
from celery_antflow.send.calls import batch_record
from celery_antflow.send.eager_results import PendingResult
from celery_antflow.send.merging import own_terms
from celery_antflow.store import clock, records
from celery_antflow.store.store import Store
from celery_antflow.tasks import local_calls
from celery_antflow.tasks.batch_function import SharedRun
from celery_antflow.tasks.limits_header import LIMITS_HEADER
from celery_antflow.tasks.plans import is_ordered

#: A send's `apply`, with its arguments and options. It returns the `EagerResult`.
Run = functools.partial[Any]


@dataclass
class _Call:
    run: Run
    plan: Plan
    result: PendingResult


@dataclass(eq=False)
class _Job:
    """One run of a task's function: one call, or the calls of a batch."""

    task: Any
    #: Sends with this key may join it.
    key: Hashable
    #: The jobs of one line run one at a time, in order.
    line: Hashable
    sent_at: float
    calls: list[_Call] = field(default_factory=list)
    #: On the store's clock: when it may start.
    due: float = -math.inf
    is_running: bool = False


class EagerCalls:
    """The eager calls of one store that have not ended, and those that a `period` remembers."""

    def __init__(self, store: Store) -> None:
        self._store = weakref.proxy(store)
        self._lock = threading.Lock()
        self._lines: dict[Hashable, list[_Job]] = {}
        #: By key: until when it is remembered, and the result.
        self._remembered: dict[Hashable, tuple[float, PendingResult]] = {}

    def send(self, task: Any, plan: Plan, run: Run) -> Any:
        """Return the result of the call that this send makes or joins."""
        key = _key(task, plan, run.keywords)
        line = plan.needs[0].id if plan.ordered else key
        # A snooze or a throttle may have moved the clock past a call that still waits.
        self._run_due(line)
        with self._lock:
            result = self._enter(_Job(task, key, line, self._now()), plan, run)
        self._run_due(line)
        return result.outcome or result

    def advance(self, seconds: float) -> None:
        """Move the clock, stopping on the way to run each call as it falls due."""
        end = self._now() + seconds
        while (job := self._next_to_start()) and job.due <= end:
            self._move_clock_to(job.due)
            self._run_due(job.line)
        self._move_clock_to(end)

    def revoke(self, task_ids: Container[str]) -> None:
        with self._lock:
            for job in [job for job in self._jobs() if not job.is_running]:
                for call in [call for call in job.calls if call.result.id in task_ids]:
                    job.calls.remove(call)
                    reason = TaskRevokedError("revoked")
                    call.result.end(EagerResult(call.result.id, reason, states.REVOKED))
                if not job.calls:
                    self._remove(job)

    def _enter(self, new: _Job, plan: Plan, run: Run) -> PendingResult:
        rule, now = plan.merge, new.sent_at
        job = next((job for job in self._jobs() if self._may_join(job, new, plan)), None)
        until, remembered = self._remembered.get(new.key, (-math.inf, None))
        if remembered and now < until and all(job.key != new.key for job in self._jobs()):
            return remembered
        if not job:
            job = new
            self._lines.setdefault(job.line, []).append(job)
        if plan.gathering or not job.calls:
            task_id = run.keywords["task_id"]
            hurry = functools.partial(self._hurry, job)
            result = PendingResult(task_id, hurry, functools.partial(self.revoke, [task_id]))
            job.calls.append(_Call(run, plan, result))
        if isinstance(rule, Debounce):
            job.calls[0].run = run
        if clock.skips_sleeps(self._store):
            if isinstance(rule, Debounce):
                job.due = min(now + rule.seconds, job.sent_at + (rule.max_wait or math.inf))
            elif plan.gathering:
                is_full = len(job.calls) >= plan.gathering.size
                job.due = now if is_full else job.sent_at + plan.gathering.max_wait
        return job.calls[-1].result

    def _may_join(self, job: _Job, new: _Job, plan: Plan) -> bool:
        if new.key is None or job.key != new.key:
            return False
        if job.is_running:
            sender = new.task.app.current_worker_task
            is_itself = sender and sender.request.id == job.calls[0].result.id
            is_unique = isinstance(plan.merge, Unique) and plan.merge.until == "finished"
            return is_unique and not is_itself
        if not plan.gathering:
            return True
        total = summed([*(call.plan for call in job.calls), plan])
        if len(job.calls) < plan.gathering.size and all(n.cost <= n.capacity for n in total):
            return True
        job.key, job.due = None, min(job.due, new.sent_at)  # It closes early.
        return False

    def _jobs(self) -> Iterator[_Job]:
        return (job for line in self._lines.values() for job in line)

    def _remove(self, job: _Job) -> None:
        self._lines[job.line].remove(job)
        if not self._lines[job.line]:
            del self._lines[job.line]

    def _next_to_start(self) -> _Job | None:
        with self._lock:
            heads = [line[0] for line in self._lines.values() if not line[0].is_running]
        return min(heads, key=lambda job: job.due, default=None)

    def _hurry(self, job: _Job) -> None:
        self.advance(max(job.due - self._now(), 0))

    def _run_due(self, line: Hashable) -> None:
        """Run the line's first job, and then any that was sent during that run."""
        errors: list[BaseException] = []
        while True:
            with self._lock:
                job = next(iter(self._lines.get(line, ())), None)
                if job is None or job.is_running or job.due > self._now():
                    break
                job.is_running = True
            outcomes = _run(job, errors)
            with self._lock:
                self._remove(job)
                for call, outcome in zip(job.calls, outcomes, strict=True):
                    call.result.end(outcome)
                self._remember(job)
        if errors:  # as `task_eager_propagates` asks
            raise errors[0]

    def _remember(self, job: _Job) -> None:
        rule, result = job.calls[0].plan.merge, job.calls[0].result
        self._remembered.pop(job.key, None)
        if isinstance(rule, Unique) and rule.period and result.successful():
            self._remembered[job.key] = job.sent_at + rule.remembered_for, result
        while self._remembered:
            oldest = next(iter(self._remembered))
            if self._remembered[oldest][0] > self._now():
                break
            del self._remembered[oldest]

    def _now(self) -> float:
        return clock.monotonic(self._store)

    def _move_clock_to(self, moment: float) -> None:
        if (seconds := moment - self._now()) > 0:
            clock.advance(self._store.settings.store_url, seconds)


def _key(task: Any, plan: Plan, options: dict[str, Any]) -> Hashable:
    if plan.merge:
        limits = (options.get("headers") or {}).get(LIMITS_HEADER)
        time_limits = options.get("time_limit"), options.get("soft_time_limit")
        return plan.merge_key.id, *own_terms(task, plan.merge, limits, time_limits)
    if plan.gathering:
        record = records.plan_record(plan)
        record["name"], record["priority"] = task.name, options.get("priority") or 0
        record["route"] = records.route(records.ANY_GROUP, str(options.get("queue")))
        return batch_record(plan.gathering, record)["tag"]
    return None


def _run(job: _Job, errors: list[BaseException]) -> list[Any]:
    """Return the result of each of the job's calls. What is raised goes to `errors`."""

    def failure(call: _Call, error: BaseException) -> Any:
        errors.append(error)
        return EagerResult(call.result.id, error, states.FAILURE)

    def run(call: _Call, **options: Any) -> Any:
        try:
            with denied_join_result():
                return call.run(task_id=call.result.id, **options)
        except BaseException as error:
            return failure(call, error)

    if not job.calls[0].plan.gathering:
        return [run(job.calls[0])]
    arguments = [call.run.keywords for call in job.calls]
    shared = SharedRun(job.task.name, [(a["args"] or (), a["kwargs"] or {}) for a in arguments])
    outcomes = []
    try:
        with local_calls.batch_permits(job.task, [call.plan for call in job.calls]):
            for position, call in enumerate(job.calls):
                headers = {**(call.run.keywords.get("headers") or {}), local_calls.PAID: True}
                with shared.member(position):
                    outcomes.append(run(call, headers=headers))
    except BaseException as error:  # such as a `WaitTimeout`
        outcomes += [failure(call, error) for call in job.calls[len(outcomes) :]]
    return outcomes


_by_store: weakref.WeakKeyDictionary[Store, EagerCalls] = weakref.WeakKeyDictionary()


def eager_calls(store: Store) -> EagerCalls:
    return _by_store.get(store) or _by_store.setdefault(store, EagerCalls(store))


def may_wait(task: Any) -> bool:
    """Tell whether an eager send of this task can return before its call has run."""
    declaration = getattr(task, "antflow_declaration", None)
    return bool(declaration and (declaration.merge_key or declaration.batch or is_ordered(task)))


def send(task: Any, run: Run) -> Any:
    """Return the result for the sender of a call that `may_wait`."""
    options = run.keywords
    try:
        plan = local_calls.local_plan(
            task, options["args"] or (), options["kwargs"] or {}, options.get("headers") or {}
        )
    except Exception:
        if is_ordered(task):
            raise
        return run()  # The call fails with the same error, as it would on a worker.
    return eager_calls(store_for(task.app)).send(task, plan, run)


def revoke(app: Any, task_ids: Container[str]) -> None:
    eager_calls(store_for(app)).revoke(task_ids)
