"""Turns templates and functions over a task's arguments into functions of one call."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from celery.exceptions import TaskPredicate, Terminated, WorkerShutdown, WorkerTerminate

from celery_antflow.apps import current_worker
from celery_antflow.compat import stacks
from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.keys import key_text, parse_template

#: One call's arguments by name, with defaults filled in.
Values = Mapping[str, Any]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# One step into an argument: `.id` or `[id]`.
_STEP = re.compile(r"\.([^.\[]+)|\[([^\]]+)\]")
# Celery does not take these for a task's failure. It would requeue the call, or leave it PENDING.
_NOT_FAILURES = (TaskPredicate, Terminated, MemoryError)


class Arguments:
    """The parameters of a task's function, without a bound task's `self`."""

    def __init__(self, function: Callable[..., Any], *, is_bound: bool) -> None:
        self.function_name = getattr(function, "__name__", repr(function))
        parameters = list(inspect.signature(function).parameters.values())
        if is_bound and parameters and parameters[0].kind in _POSITIONAL:
            del parameters[0]
        self._is_bound = is_bound
        by_kind = {p.kind: p.name for p in parameters}
        self._positional = [p.name for p in parameters if p.kind in _POSITIONAL]
        self._keyword_only = [p.name for p in parameters if p.kind is Parameter.KEYWORD_ONLY]
        self._rest = by_kind.get(Parameter.VAR_POSITIONAL)
        self._extra = by_kind.get(Parameter.VAR_KEYWORD)
        self._names = [p.name for p in parameters if p.kind is not Parameter.VAR_KEYWORD]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Values:
        values = {**self.defaults, **kwargs}
        values.update(zip(self._positional, args, strict=False))
        if self._rest:
            values[self._rest] = tuple(args[len(self._positional) :])
        return values

    def key(self, source: str | Callable[..., Any], what: str) -> Callable[[Values], str]:
        """Compile a key that is given as text, a template or a function."""
        if isinstance(source, str):
            return self.template(source, what)
        function = self.function(source, what)

        def key(values: Values) -> str:
            if (value := function(values)) is None:
                raise ConfigurationError(f"{what} came out as None; return an id or a name.")
            return key_text(value)

        return key

    def template(self, template: str, what: str) -> Callable[[Values], str]:
        """Compile a format string such as `deploy-{env}`."""
        parts = [
            (text, None if field is None else self._field(field, spec, conversion, template, what))
            for text, field, spec, conversion in parse_template(template, what)
        ]

        def fill(values: Values) -> str:
            try:
                return "".join([text + field(values) if field else text for text, field in parts])
            except (LookupError, AttributeError, TypeError, ValueError) as error:
                raise ConfigurationError(
                    f"{what} is {template!r}, which this call's arguments cannot fill in "
                    f"({type(error).__name__}: {error})."
                ) from error

        return fill

    def function(self, function: Callable[..., Any], what: str) -> Callable[[Values], Any]:
        """Adapt a function of the task's arguments.

        If its parameters are named after some of the task's, it is given those. Otherwise it is
        called as the task is, with all of them.
        """
        return _failing_only_its_call(self._adapted(function, what), what)

    def _adapted(self, function: Callable[..., Any], what: str) -> Callable[[Values], Any]:
        if inspect.iscoroutinefunction(function):
            raise ConfigurationError(f"{what} is an `async def`; use a plain function.")
        try:
            signature = inspect.signature(function)
        except ValueError:  # a built-in such as `str`
            return self._with_all(function)
        parameters = signature.parameters.values()
        kinds = {p.kind for p in parameters}
        named = [p for p in parameters if p.kind not in _VARIADIC]
        unknown = [p.name for p in named if p.default is p.empty and p.name not in self._names]
        takes_all = self._can_take_all(signature)
        if takes_all and (
            unknown
            or Parameter.POSITIONAL_ONLY in kinds
            or (Parameter.VAR_POSITIONAL in kinds and not named)
        ):
            self._check_positions([p.name for p in named if p.kind in _POSITIONAL], what)
            return self._with_all(function)
        if unknown and not self._extra:
            raise self._unknown(f"{what} is a function that takes {unknown[0]!r}")
        if Parameter.VAR_KEYWORD in kinds:
            return lambda values: function(**values)
        names = [p.name for p in named]
        return lambda values: function(**{name: values[name] for name in names if name in values})

    def _check_positions(self, names: list[str], what: str) -> None:
        """Refuse a function whose parameter has one argument's name and another's position."""
        for name, given in zip(names, self._positional, strict=False):
            if name != given and (name in self._names or (name == "self" and self._is_bound)):
                raise ConfigurationError(
                    f"{what} is a function that takes ({', '.join(names)}), so its {name!r} would "
                    f"be given the task's {given!r}. Use the names of the task's arguments, "
                    f"without self: {', '.join(self._names)}."
                )

    def _can_take_all(self, signature: inspect.Signature) -> bool:
        try:
            signature.bind(*self._positional, **dict.fromkeys(self._keyword_only))
        except TypeError:
            return bool(self._rest)
        return True

    def _with_all(self, function: Callable[..., Any]) -> Callable[[Values], Any]:
        def call(values: Values) -> Any:
            rest = dict(values)
            if missing := [name for name in self._positional if name not in rest]:
                raise TypeError(f"{self.function_name}() lacks the argument {missing[0]!r}")
            args = [rest.pop(name) for name in self._positional]
            return function(*args, *(rest.pop(self._rest) if self._rest else ()), **rest)

        return call

    def _field(
        self, field: str, spec: str | None, conversion: str | None, template: str, what: str
    ) -> Callable[[Values], str]:
        name, *_ = re.split(r"[.\[]", field)
        path = field[len(name) :]
        if name.isdecimal() and int(name) < len(self._positional):
            name = self._positional[int(name)]
        elif name.isdecimal() and self._rest:
            name, path = self._rest, f"[{int(name) - len(self._positional)}]{path}"
        if name not in self._names and not (self._extra and name.isidentifier()):
            raise self._unknown(f"{what} is {template!r}, which names {{{name}}}")
        if conversion not in (None, "s") or "{" in (spec or ""):
            raise ConfigurationError(
                f"{what} is {template!r}, but a key cannot use !r, !a or nested fields. "
                f"Write {{{field}}}, or use a function."
            )
        if name == self._extra:
            raise ConfigurationError(
                f"{what} is {template!r}; name the keyword argument itself, as in {{tenant_id}}."
            )

        if _STEP.sub("", path):
            raise ConfigurationError(
                f"{what} is {template!r}; reach into an argument as in {{{name}.id}} or "
                f"{{{name}[id]}}."
            )
        steps = _STEP.findall(path)

        def text(values: Values) -> str:
            value = values[name]
            for attribute, item in steps:
                value = _part_of(value, attribute, item)
            if not spec:
                return key_text(value)
            return format(key_text(value) if conversion else value, spec)

        return text

    def _unknown(self, start: str) -> ConfigurationError:
        known = f"Its arguments are: {', '.join(self._names)}." if self._names else "It has none."
        return ConfigurationError(f"{start}, but the task has no such argument. {known}")


def _failing_only_its_call(function: Callable[[Values], Any], what: str) -> Callable[[Values], Any]:
    """Make whatever a user's function raises at the gate an ordinary failure of that call.

    The gate runs it in the worker's main process, which `sys.exit()` would end. In a direct call
    or in a sender, the exception reaches the caller as it is.
    """

    def call(values: Values) -> Any:
        try:
            return function(values)
        except (WorkerShutdown, WorkerTerminate):  # from a signal handler that interrupted it
            raise
        except BaseException as error:
            is_failure = isinstance(error, Exception) and not isinstance(error, _NOT_FAILURES)
            is_at_gate = current_worker() is not None and not stacks.tasks()
            if is_failure or not is_at_gate:
                raise
            raise ConfigurationError(
                f"{what} raised {type(error).__name__}. To fail a call, raise an ordinary "
                "exception."
            ) from error

    return call


def _part_of(value: Any, attribute: str, item: str) -> Any:
    """Take `.id` and `[id]` alike: a model is an object in a direct call, a dict in a message."""
    if attribute:
        is_key = isinstance(value, Mapping) and attribute in value
        return value[attribute] if is_key else getattr(value, attribute)
    if not hasattr(value, "__getitem__"):
        return getattr(value, item)
    return value[int(item) if item.isdecimal() else item]
