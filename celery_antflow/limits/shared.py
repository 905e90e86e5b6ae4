"""The limits that users declare once and share: `Semaphore` and `RateLimit`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, ClassVar, Literal, TypeVar, cast

from celery_antflow import running
from celery_antflow.errors import ConfigurationError
from celery_antflow.limits import charges, checks, process_rates
from celery_antflow.limits.keys import key_text, parse_template
from celery_antflow.limits.needs import Need, check_name
from celery_antflow.store import rates

_Self = TypeVar("_Self", bound="Limit")

#: The family of mutexes whose names are known only when they are taken.
UNDECLARED_MUTEXES = "*"


def mutex_need(name: object, family: str | None = UNDECLARED_MUTEXES) -> Need:
    is_no_name = type(name) is not str and (
        name is None or callable(name) or isinstance(name, (bool, list, Mapping, Limit))
    )
    if is_no_name or name == "":
        raise ConfigurationError(
            f"A mutex needs a name, such as 'deploy-prod', and this one is {name!r:.80}."
        )
    return Need("mutex", key_text(name), family_name=family)


class Limit:
    """What semaphores and rate limits share. Instances never change."""

    _scopes: ClassVar[tuple[str, ...]]
    _size_word: ClassVar[str]
    _check_size: Callable[[object, str], float]
    _check_cost: Callable[[object, str], float]

    def __init__(self, name: str, size: Any, key: Any, scope: str) -> None:
        kind = type(self).__name__
        if not check_name(name, f"The name of a {kind}"):
            raise ConfigurationError(f"A {kind} needs a name that is not empty.")
        self.name = name
        if scope not in self._scopes:
            raise ConfigurationError(
                f"The scope of {self} must be {' or '.join(map(repr, self._scopes))}, "
                f"not {scope!r}."
            )
        self.scope = scope
        if callable(size) and key is None:
            raise ConfigurationError(
                f"The {self._size_word} of {self} is a function, so calls would disagree about "
                "one limit. Add key=, to give each its own, or use a number."
            )
        if isinstance(key, str):
            parts = parse_template(key, f"The key of {self}")
            if all(field is None for _, field, _, _ in parts):
                key = _Fixed("".join(text for text, *_ in parts))
        elif key is not None and not callable(key):
            raise ConfigurationError(
                f"The key of {self} must be a template such as '{{tenant_id}}', or a function, "
                f"not {key!r}."
            )
        what = f"The {self._size_word} of {self}"
        self.declared_size = size if callable(size) else self._check_size(size, what)
        self.declared_cost: Any = 1
        #: A template or a function, unless the key is fixed or absent.
        self.key_source = None if isinstance(key, _Fixed) else key
        self.fixed_key: str | None = str(key) if isinstance(key, _Fixed) else None
        self._need: Need | None = None

    def key(self: _Self, value: object) -> _Self:
        """Return this limit for one key. The value is plain text, never a template."""
        if value is None:
            raise ConfigurationError(f"The key given to {self} is None; pass an id or a name.")
        text = check_name(key_text(value), f"The key of {self}")
        return self._with(key_source=None, fixed_key=text)

    def cost(self: _Self, amount: float | Callable[..., float]) -> _Self:
        """Return this limit, taking `amount` units at a time. A cost of 0 never waits."""
        return self._with(declared_cost=amount if callable(amount) else self._checked_cost(amount))

    @property
    def is_fixed(self) -> bool:
        """Whether nothing in it depends on a task's arguments."""
        return not (self.key_source or callable(self.declared_size) or callable(self.declared_cost))

    def fixed_need(self) -> Need:
        """Return its need where there are no arguments to compute one from."""
        if self._need is None:
            if self.key_source:
                raise ConfigurationError(
                    f"{self} is keyed, and only a task's own options can fill in its key. "
                    "Say which key you mean, as in limit.key('acme')."
                )
            if not self.is_fixed:
                raise ConfigurationError(
                    f"The {self._size_word} or cost of {self} is a function, and only a task's "
                    f"own options can call it. Use numbers here, as in {type(self).__name__}"
                    f"({self.name!r}, 10).key('acme').cost(2), which is the same limit."
                )
            self._need = self.need(self.fixed_key, self.declared_size, self.declared_cost)
        return self._need

    def need(self, key: str | None, size: object, cost: object) -> Need:
        """Return its need for one call, given that call's key, size and cost."""
        raise NotImplementedError

    def _checked_size(self, size: object) -> float:
        # This runs for every call, so it skips a number that was checked at declaration.
        if size is self.declared_size and not callable(size):
            return cast(float, size)
        return self._check_size(size, f"The {self._size_word} of {self}")

    def _checked_cost(self, cost: object) -> float:
        if cost is self.declared_cost and not callable(cost):
            return cast(float, cost)
        return self._check_cost(cost, f"The cost of {self}")

    def _with(self: _Self, **changes: object) -> _Self:
        changed = copy.copy(self)
        vars(changed).update(changes, _need=None)
        return changed

    def __getstate__(self) -> dict[str, Any]:
        # Other releases read this pickle, and may keep `Need` in another module. So it is left out.
        return {**vars(self), "_need": None}

    def _identity(self) -> tuple[object, ...]:
        return type(self), *(value for name, value in vars(self).items() if name != "_need")

    # Beat compares an entry's options to see whether its schedule has changed.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Limit) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.name!r}"

    def __repr__(self) -> str:
        key = self.key_source or self.fixed_key
        return (
            f"<{self}: {self._size_word}={self.declared_size!r}"
            + ("" if key is None else f", key={key!r}")
            + ("" if self.declared_cost == 1 else f", cost={self.declared_cost!r}")
            + ">"
        )


class _Fixed(str):
    """A key with no placeholder."""


class Semaphore(Limit):
    """At most `size` holders at once, over any tasks and all workers.

    `key` gives each key a semaphore of its own: a template over the task's arguments, or a
    function of them. With a key, `size` may be such a function too. `scope="worker"` counts on
    each worker apart.
    """

    __module__ = "celery_antflow"  # Pickles name this path, which every release has.
    _scopes = ("global", "worker")
    _size_word = "size"
    _check_size = staticmethod(checks.count)
    _check_cost = staticmethod(checks.whole_number)

    def __init__(
        self,
        name: str,
        size: int | Callable[..., int],
        *,
        key: str | Callable[..., object] | None = None,
        scope: Literal["global", "worker"] = "global",
    ) -> None:
        super().__init__(name, size, key, scope)

    def need(self, key: str | None, size: object, cost: object) -> Need:
        return Need(
            "semaphore",
            self.name,
            self._checked_size(size),
            self._checked_cost(cost),
            key,
            per_worker=self.scope == "worker",
        )

    def __json__(self) -> dict[str, Any]:
        """Kombu calls this for a semaphore in a signature's options."""
        need = self.fixed_need()
        record = {"name": self.name, "size": need.size, "cost": need.cost, "key": need.key}
        return {"v": 1, **record, "scope": self.scope}


class RateLimit(Limit):
    """At most `rate` units in any span of `per` seconds, over any tasks and all workers.

    With a `burst` it is a leaky bucket: that many units pass at once, and later ones are evenly
    spaced. `key` is as for a `Semaphore`. `scope="process"` counts in this process alone.

    With `adaptive=True`, `rate` is a ceiling. The rate falls with each `backoff()`, down to
    `min_rate` (default: a hundredth of the ceiling), and climbs again while calls are not refused.
    """

    __module__ = "celery_antflow"  # Pickles name this path, which every release has.
    _scopes = ("global", "process")
    _size_word = "rate"
    _check_size = staticmethod(checks.positive)
    _check_cost = staticmethod(checks.not_negative)
    # Only an adaptive limit has these among its own attributes, so that any other is equal to the
    # one that an older release pickled.
    adaptive = False
    min_rate: float | None = None

    def __init__(
        self,
        name: str,
        rate: float | Callable[..., float],
        per: float = 60.0,
        *,
        burst: float | None = None,
        key: str | Callable[..., object] | None = None,
        scope: Literal["global", "process"] = "global",
        adaptive: bool = False,
        min_rate: float | None = None,
    ) -> None:
        super().__init__(name, rate, key, scope)
        self.per = checks.positive(per, f"The period (per=) of {self}")
        self.burst = None if burst is None else checks.positive(burst, f"The burst of {self}")
        if not isinstance(adaptive, bool):
            raise ConfigurationError(
                f"adaptive= of {self} must be True or False, not {adaptive!r}."
            )
        if adaptive:
            self._make_adaptive(min_rate)
        elif min_rate is not None:
            raise ConfigurationError(
                f"{self} has min_rate=, which is the floor of an adaptive rate. Add adaptive=True."
            )

    def _make_adaptive(self, min_rate: float | None) -> None:
        if self.scope == "process":
            raise ConfigurationError(
                f"{self} is adaptive, and such a rate is learned in the store, by all workers "
                "together. Drop scope='process'."
            )
        self.adaptive = True
        if min_rate is not None:
            self.min_rate = checks.positive(min_rate, f"The min_rate of {self}")
            if not callable(self.declared_size) and self.min_rate > self.declared_size:
                raise ConfigurationError(
                    f"The min_rate of {self} is {min_rate!r}, which is above its rate of "
                    f"{self.declared_size!r}. The rate is the ceiling, and min_rate the floor."
                )

    def need(self, key: str | None, size: object, cost: object) -> Need:
        rate = self._checked_size(size)
        # Half a call a second is a fair rate, but a bucket of half a call would admit none.
        burst = 1 if self.burst is None and rate < 1 else self.burst
        floor = min(self.min_rate or rate / 100, rate) if self.adaptive else None
        cost = self._checked_cost(cost)
        return Need("rate", self.name, rate, cost, key, self.per, burst, min_rate=floor)

    def adjust(self, amount: float) -> None:
        """Charge `amount` more units without waiting, or give some back if it is negative."""
        amount = checks.number(amount, f"The amount by which to adjust {self}")
        need = self.cost(1).fixed_need()
        if self.scope == "process":
            process_rates.adjust(need, amount)
        elif amount:
            # The charge was that of the latest block, or else of the running call's throttle.
            permit = running.current_permit()
            charged = max(charges.in_store.latest(need) or 0, permit.token if permit else 0)
            rates.adjust(running.store(), need, amount, int(charged))

    def backoff(self, seconds: float | timedelta | str | None = None) -> None:
        """Admit nobody for `seconds`, not even those who already wait.

        An adaptive rate also falls, and may leave the seconds out.
        """
        if seconds is None and not self.adaptive:
            raise ConfigurationError(
                f"backoff() of {self} needs the seconds to wait, as in backoff(30). Only a limit "
                "with adaptive=True may leave them out."
            )
        seconds = checks.pause(
            0 if seconds is None else seconds, f"The seconds for which {self} backs off"
        )
        need = self.cost(1).fixed_need()
        if self.scope == "process":
            process_rates.backoff(need, seconds)
        else:
            rates.backoff(running.store(), need, seconds)
