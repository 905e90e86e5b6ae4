"""The limits that a task declares: checked once, and compiled so that each call is cheap."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits import checks
from celery_antflow.limits.batching import Batch, Gathering
from celery_antflow.limits.call_limits import CallLimits
from celery_antflow.limits.keys import parse_template
from celery_antflow.limits.needs import Need, OnConflict, Plan, in_order
from celery_antflow.limits.shared import Limit, RateLimit, Semaphore, mutex_need
from celery_antflow.tasks.arguments import Arguments, Values
from celery_antflow.tasks.merge_keys import MergeKey
from celery_antflow.tasks.options import CALL_OPTIONS, OPTIONS, STORE_OPTIONS, SendTo
from celery_antflow.tasks.pairs import refuse_bad_pairs
from celery_antflow.tasks.shares import compile_share

_RATE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*/\s*([smhd])\s*")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def mutex_needs(names: Iterable[object]) -> Iterator[Need]:
    """Yield each name's need only when asked for, so that `in_order` can stop a long list early."""
    seen: set[object] = set()
    for name in names:
        if type(name) in (str, int):
            if name in seen:
                continue
            seen.add(name)
        yield mutex_need(name)


def not_one_mutex(owner: str, mutexes: int) -> ConfigurationError:
    return ConfigurationError(
        f"{owner} has ordered=True, which keeps the order of exactly one mutex, such as "
        f"mutex='endpoint-{{endpoint}}', but it takes {mutexes}. For any further lock, use a "
        "Semaphore of size 1."
    )


def listed(value: Any) -> list[Any]:
    """Return an option that takes one or several as a list."""
    if isinstance(value, (list, tuple, set, frozenset)):
        return list(value)
    return [] if value is None else [value]


class Declaration:
    """A limited task has one as `antflow_declaration`."""

    def __init__(self, options: Mapping[str, Any], arguments: Arguments) -> None:
        self.options = options
        self.arguments = arguments
        self._owner = arguments.function_name
        for name in options:
            if name not in OPTIONS:
                raise ConfigurationError(
                    f"{self._owner} has the unknown antflow option {name!r}. "
                    f"The options are: {', '.join(OPTIONS)}."
                )
        self._fixed: list[Need] = []
        self._computed: list[Callable[[Values], Iterable[Need]]] = []
        #: Throttles written as text, such as "100/m", by unit. They are named after the task.
        self._own_rates: dict[str, float] = {}
        self._concurrency = self._optional("concurrency", checks.count)
        self._wait_timeout = self._optional("wait_timeout", checks.not_negative)
        self.on_conflict: OnConflict = self._choice("on_conflict", OnConflict, "wait")
        implied = "store" if any(map(options.get, STORE_OPTIONS)) else None
        #: Where senders put a call. None leaves it to the setting `antflow_send_to`.
        self.send_to: SendTo | None = self._choice("send_to", SendTo, implied)
        mutexes = listed(options.get("mutex"))
        for name in mutexes:
            self._add_mutex(name)
        self.has_mutex = bool(mutexes)
        self.is_ordered = self._check_ordered(len(mutexes))
        self.batch: Batch | None = options.get("batch")
        self._gathering = None if self.batch is None else self._compile_batch(self.batch)
        for semaphore in listed(options.get("semaphore")):
            self._add_semaphore(semaphore)
        for throttle in listed(options.get("throttle")):
            self._add_throttle(throttle)
        self.merge_key = MergeKey.from_options(options, arguments)
        fair = options.get("fair")
        self._share = None if fair is None else compile_share(fair, arguments)
        refuse_bad_pairs(options, self._owner)
        self._uses_arguments = bool(self._computed or self.merge_key or self._share or self.batch)
        takes_permits = self._concurrency or self._fixed or self._own_rates or self._uses_arguments
        #: False where calls can go from the broker to the pool without entering the store.
        self.has_needs = bool(takes_permits) or self.send_to == "store"
        self._plans: dict[tuple[str, str], Plan] = {}
        self._call_limits: dict[str, CallLimits] = {}
        # Build both once now, so that a bad option fails at import and not at the first call.
        self._fixed_plan(self._owner, "default")
        self.call_limits(self._owner)

    def plan(
        self, task_name: str, group: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Plan:
        plan = self._plans.get((task_name, group)) or self._fixed_plan(task_name, group)
        if not self._uses_arguments:
            return plan
        values = self.arguments.bind(args, kwargs)
        needs = list(plan.needs)
        for compute in self._computed:
            needs += compute(values)
        if self.merge_key:
            needs.append(self.merge_key.need(task_name, values))
        return Plan(
            in_order(needs),
            self.on_conflict,
            self._wait_timeout,
            merge=self.merge_key.rule if self.merge_key else None,
            share=self._share(values) if self._share else None,
            ordered=self.is_ordered,
            gathering=self._gathering(values) if self._gathering else None,
        )

    def call_limits(self, task_name: str) -> CallLimits:
        if task_name not in self._call_limits:
            options = {name: self.options.get(name) for name in CALL_OPTIONS}
            self._call_limits[task_name] = CallLimits.declare(task_name, **options)
        return self._call_limits[task_name]

    def _fixed_plan(self, task_name: str, group: str) -> Plan:
        needs = list(self._fixed)
        if self._concurrency:
            key = None if group == "default" else group
            needs.append(Need("task", task_name, self._concurrency, key=key))
        for unit, rate in self._own_rates.items():
            name = task_name if len(self._own_rates) == 1 else f"{task_name}/{unit}"
            needs.append(RateLimit(name, rate, _SECONDS[unit]).fixed_need())
        plan = Plan(in_order(needs), self.on_conflict, self._wait_timeout, ordered=self.is_ordered)
        self._plans[task_name, group] = plan
        return plan

    def _optional(self, option: str, check: Callable[[object, str], float]) -> float | None:
        value = self.options.get(option)
        return None if value is None else check(value, f"{option} of {self._owner}")

    def _choice(self, option: str, choices: Any, default: str | None) -> Any:
        value = checks.choice(self.options.get(option), choices, f"{option} of {self._owner}")
        return value or default

    def _check_ordered(self, mutexes: int) -> bool:
        ordered = self.options.get("ordered")
        if ordered is not None and not isinstance(ordered, bool):
            raise ConfigurationError(
                f"ordered of {self._owner} must be True or False, not {ordered!r}. The key goes "
                "in mutex=."
            )
        if ordered and mutexes != 1:
            raise not_one_mutex(self._owner, mutexes)
        return bool(ordered)

    def _compile_batch(self, batch: object) -> Callable[[Values], Gathering]:
        if not isinstance(batch, Batch):
            raise ConfigurationError(
                f"batch of {self._owner} must be a Batch, such as Batch(64, max_wait=0.5), "
                f"not {batch!r}."
            )
        size, max_wait = batch.size, batch.max_wait
        if batch.key is None:
            return lambda _: Gathering(size, max_wait, None)
        key = self.arguments.key(batch.key, f"The key of Batch on {self._owner}")
        return lambda values: Gathering(size, max_wait, key(values))

    def _add_mutex(self, name: object) -> None:
        what = f"The mutex of {self._owner}"
        if callable(name):
            function = self.arguments.function(name, what)
            self._computed.append(lambda values: _mutexes(function(values), what))
        elif not isinstance(name, str) or not name:
            raise ConfigurationError(
                f"{what} must be a name, a template such as 'deploy-{{env}}', a function or a "
                f"list of those, not {name!r}."
            )
        elif any(field is not None for _, field, _, _ in parse_template(name, what)):
            fill, family = self.arguments.template(name, what), name
            self._computed.append(lambda values: [mutex_need(fill(values), family)])
        else:
            self._fixed.append(mutex_need(name.format(), None))

    def _add_semaphore(self, semaphore: object) -> None:
        if not isinstance(semaphore, Semaphore):
            raise ConfigurationError(
                f"semaphore of {self._owner} must be a Semaphore, such as Semaphore('db', 10), or "
                f"a list of them, not {semaphore!r}. A RateLimit goes in throttle=."
            )
        self._add_limit(semaphore)

    def _add_throttle(self, throttle: object) -> None:
        if isinstance(throttle, RateLimit) and throttle.scope == "process":
            raise ConfigurationError(
                f"throttle of {self._owner} counts starts over all workers, but {throttle} has "
                "scope='process'. Drop the scope, or use it in the task, with rate_limit()."
            )
        if isinstance(throttle, RateLimit):
            self._add_limit(throttle)
        elif isinstance(throttle, str) and (found := _RATE.fullmatch(throttle)):
            rate = checks.positive(float(found[1]), f"throttle of {self._owner}")
            self._own_rates[found[2]] = min(rate, self._own_rates.get(found[2], rate))
        else:
            raise ConfigurationError(
                f"throttle of {self._owner} must be a RateLimit, text such as '100/m' (with s, m, "
                f"h or d), or a list of those, not {throttle!r}."
            )

    def _add_limit(self, limit: Limit) -> None:
        if limit.is_fixed:
            self._fixed.append(limit.fixed_need())
            return
        where = f"of {limit} on {self._owner}"
        key = self._key(limit, f"The key {where}")
        size = self._number(limit.declared_size, f"The size {where}")
        cost = self._number(limit.declared_cost, f"The cost {where}")
        if not callable(limit.declared_size) and not callable(limit.declared_cost):
            in_order([limit.need(None, limit.declared_size, limit.declared_cost)])
        is_summed = self.batch is not None and callable(limit.declared_cost)

        def needs(values: Values) -> list[Need]:
            need = limit.need(key(values), size(values), cost(values))
            return [replace(need, is_summed=True) if is_summed else need]

        self._computed.append(needs)

    def _key(self, limit: Limit, what: str) -> Callable[[Values], str | None]:
        if limit.key_source is None:
            return lambda _: limit.fixed_key
        return self.arguments.key(limit.key_source, what)

    def _number(self, source: Any, what: str) -> Callable[[Values], object]:
        return self.arguments.function(source, what) if callable(source) else lambda _: source


def _mutexes(names: object, what: str) -> tuple[Need, ...]:
    if isinstance(names, tuple):
        raise ConfigurationError(
            f"{what} came out as the tuple {names!r:.80}, which could be one name or several. "
            "Return text for one mutex, or a list for several."
        )
    several = names if isinstance(names, (list, set, frozenset)) else [names]
    return in_order(mutex_needs(several))
