"""One stage of a pipeline as its user declares it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NoReturn

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits import checks
from celery_antflow.limits.call_limits import CallLimits
from celery_antflow.limits.needs import check_name
from celery_antflow.pipeline.definition import functions
from celery_antflow.pipeline.definition.signatures import as_task, signature_of

_BUFFERED_FOR_EACH_WORKER = 10
_STAGE_ATTEMPTS = 3


@dataclass(frozen=True, eq=False)
class Stage:
    """Tasks that each item goes through in turn, with at most `workers` items inside at once.

    `tasks` are Celery tasks, signatures or module-level functions. Each gets the result of the
    one before. The limits hold over all workers and all runs of the pipeline.
    """

    name: str
    workers: int
    tasks: Sequence[Any]
    _: KW_ONLY
    #: How many items may wait for the stage; by default ten for each of `workers`.
    queue_capacity: int | None = None
    #: An item leaves its upstream place only into a free place here.
    pull: bool = False
    #: With `pull`: upstream starts an item only once a place here is set aside for it.
    reserve: bool = False
    #: The last task returns a list, and each element goes on through the next stages as a part.
    fan_out: bool = False
    #: The first task gets the values of all the item's parts, in order.
    join: bool = False
    #: With `join`: it runs even if parts have failed, and gets their exceptions as their values.
    allow_failed_parts: bool = False
    #: Each task gets a dict as its keyword arguments, and a list as its positional ones.
    unpack_args: bool = False
    #: Given the stage's input. If it returns True, that goes on unchanged and no task runs.
    skip_if: Callable[[Any], Any] | None = None
    #: Each is given the item's id, the value or error, and a dict of the item's fields.
    on_success: Callable[[Any, Any, dict[str, Any]], Any] | None = None
    on_failure: Callable[[Any, Any, dict[str, Any]], Any] | None = None
    on_skip: Callable[[Any, Any, dict[str, Any]], Any] | None = None
    #: How many calls of one task may run at once, by the task's full or short name.
    task_concurrency_limits: Mapping[str, int] = field(default_factory=dict)
    call_concurrency: int | None = None
    call_rate: float | None = None
    call_rate_period: float = 60.0
    call_rate_burst: float | None = None
    retry: Literal["per_task", "per_stage"] = "per_task"
    task_attempts: int = 1
    stage_attempts: int = _STAGE_ATTEMPTS
    #: The pause before another attempt, of a task or of the stage.
    task_wait_seconds: float = 1.0
    #: The Celery queue for the stage's tasks; by default their own routes.
    queue: str | None = None
    _tasks: tuple[Any, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not check_name(self.name, "A stage's name") or "/" in self.name:
            self._refuse("its name must not be empty or hold a '/'.")
        self._check_count("workers", self.workers)
        self._check_flow()
        CallLimits.declare(f"stage {self.name!r}", **self.call_limits)
        self._check_retries()
        self._check_functions()
        if self.queue is not None and not (isinstance(self.queue, str) and self.queue):
            self._refuse(f"queue must be the name of a Celery queue, not {self.queue!r}.")
        if not isinstance(self.tasks, (list, tuple)) or not self.tasks:
            self._refuse("tasks must be a list of one or more tasks, signatures or functions.")
        object.__setattr__(self, "_tasks", tuple(map(self._as_task, self.tasks)))
        self._check_task_limits()

    @property
    def capacity(self) -> int:
        return self.queue_capacity or _BUFFERED_FOR_EACH_WORKER * self.workers

    @property
    def attempts(self) -> int:
        return self.stage_attempts if self.retry == "per_stage" else self.task_attempts

    @property
    def call_limits(self) -> dict[str, Any]:
        """The `call_` options that are set."""
        names = ("call_concurrency", "call_rate", "call_rate_period", "call_rate_burst")
        given = {name: getattr(self, name) for name in names}
        return {name: value for name, value in given.items() if value != getattr(Stage, name)}

    def function_names(self, pipeline: str, *options: str) -> dict[str, str]:
        """Return the names by which workers find the functions that these options are set to."""
        return {
            option: str(functions.register(function, f"{option} of {pipeline}/{self.name}"))
            for option in options
            if (function := getattr(self, option)) is not None
        }

    def signatures(self) -> list[Any]:
        """Return a fresh signature for each task. A shared task is the current app's."""
        return [signature_of(task) for task in self._tasks]

    def limit_of(self, task_name: str) -> int | None:
        limits = self.task_concurrency_limits
        return limits.get(task_name) or limits.get(_short(task_name))

    def _refuse(self, problem: str) -> NoReturn:
        raise ConfigurationError(f"Stage {self.name!r}: {problem}")

    def _check_count(self, option: str, value: object) -> None:
        if type(value) is not int or value < 1:
            self._refuse(f"{option} must be a whole number, 1 or more, not {value!r}.")

    def _check_flow(self) -> None:
        for option in ("fan_out", "join", "allow_failed_parts", "unpack_args"):
            if not isinstance(value := getattr(self, option), bool):
                self._refuse(f"{option} must be True or False, not {value!r}.")
        if self.allow_failed_parts and not self.join:
            self._refuse("allow_failed_parts=True needs join=True.")
        if self.allow_failed_parts and (self.unpack_args or self.skip_if):
            self._refuse(
                "allow_failed_parts=True cannot go with unpack_args or skip_if, since its first "
                "task must get the list."
            )
        if self.reserve and not self.pull:
            self._refuse("reserve=True needs pull=True.")
        if self.queue_capacity is None:
            return
        if self.pull:
            self._refuse("pull=True has no buffer; remove queue_capacity, or pull.")
        if self.queue_capacity == 0:
            self._refuse("queue_capacity must be 1 or more; for no buffer, use pull=True.")
        self._check_count("queue_capacity", self.queue_capacity)

    def _check_retries(self) -> None:
        self._check_count("task_attempts", self.task_attempts)
        self._check_count("stage_attempts", self.stage_attempts)
        checks.not_negative(self.task_wait_seconds, f"task_wait_seconds of stage {self.name!r}")
        if self.retry not in ("per_task", "per_stage"):
            self._refuse(f"retry must be 'per_task' or 'per_stage', not {self.retry!r}.")
        if self.retry == "per_task" and self.stage_attempts != _STAGE_ATTEMPTS:
            self._refuse("stage_attempts needs retry='per_stage'; or set task_attempts.")
        if self.retry == "per_stage" and self.task_attempts != 1:
            self._refuse("task_attempts needs retry='per_task'; or set stage_attempts.")
        if self.retry == "per_stage" and self.pull:
            self._refuse("pull=True cannot go with retry='per_stage'; use task_attempts.")

    def _check_functions(self) -> None:
        for option in functions.OPTIONS:
            if (function := getattr(self, option)) is None:
                continue
            if isinstance(function, dict) or not callable(function):  # A signature is both.
                self._refuse(f"{option} must be a function, not {function!r}.")
            functions.register(function)

    def _as_task(self, task: object) -> Any:
        try:
            return as_task(task)
        except ConfigurationError as error:
            self._refuse(str(error))

    def _check_task_limits(self) -> None:
        limits = self.task_concurrency_limits
        if not isinstance(limits, Mapping):
            self._refuse("task_concurrency_limits must be a dict, such as {'upload': 2}.")
        names = sorted({signature.task for signature in self.signatures()}) if limits else []
        for given, size in limits.items():
            self._check_count(f"task_concurrency_limits[{given!r}]", size)
            matches = [name for name in names if given in (name, _short(name))]
            if len(matches) != 1:
                how_many = "more than one" if matches else "none"
                self._refuse(
                    f"task_concurrency_limits names {given!r}, which is {how_many} of its tasks; "
                    f"use one of {', '.join(matches or names)}."
                )


def _short(task_name: str) -> str:
    return task_name.rpartition(".")[2]
