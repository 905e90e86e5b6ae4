"""`unpack_args`: a link that spreads the value before it over its task's parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from celery.canvas import Signature

#: The keys of the dict that was spread, or the length of the list.
SPREAD_HEADER = "antflow_spread"
_TYPE = "celery_antflow.unpacking"


def unpacking(signature: Any) -> Any:
    return Unpacking({**signature, "subtask_type": _TYPE}, app=signature.app)


def value_in(args: Sequence[Any], kwargs: Mapping[str, Any], headers: Mapping[str, Any]) -> Any:
    """Return the value with which a link was called, whether or not it was spread."""
    spread = headers.get(SPREAD_HEADER)
    if spread is None:
        # An immutable signature takes no value, and may have no arguments at all.
        return args[0] if args else None
    return list(args[:spread]) if isinstance(spread, int) else {key: kwargs[key] for key in spread}


@Signature.register_type(_TYPE)
class Unpacking(Signature):
    @classmethod
    def from_dict(cls, d: Any, app: Any = None) -> Unpacking:
        return cls(d, app=app)

    def clone(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        args, kwargs = self._spread(args, kwargs, options)
        return super().clone(args, kwargs, **options)

    def apply(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        args, kwargs = self._spread(args, kwargs, options)
        return super().apply(args, kwargs, **options)

    def apply_async(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        args, kwargs = self._spread(args, kwargs, options)
        plain = Signature(
            self._unchecked_task(), self.args, self.kwargs, self.options, app=self.app
        )
        return plain.set(immutable=self.immutable).apply_async(args, kwargs, **options)

    def _spread(self, args: Any, kwargs: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        value = args[0] if args and len(args) == 1 and not self.immutable else None
        if not isinstance(value, (dict, list, tuple)):
            return args, kwargs
        headers = options.get("headers") or self.options.get("headers") or {}
        if isinstance(value, dict):
            options["headers"] = {**headers, SPREAD_HEADER: list(value)}
            return (), {**value, **(kwargs or {})}
        options["headers"] = {**headers, SPREAD_HEADER: len(value)}
        return tuple(value), kwargs

    def _unchecked_task(self) -> Any:
        """Return a copy of the task that can be sent with any arguments.

        A value that does not fit then fails this step, and not the one that has returned it.
        """
        if (task := self.app.tasks.get(self.task)) is None:
            return self.task
        copy = object.__new__(type(task))
        vars(copy).update(vars(task), typing=False)
        return copy
