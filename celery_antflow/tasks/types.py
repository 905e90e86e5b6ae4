"""What `@limited_task` returns, as type checkers see it. No object is an instance of these.

With `celery-types` installed, a limited task has all that a `Task` has, and nothing else but what
is declared here. Without it, the arguments of a call are still checked.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Protocol, TypedDict, overload

from celery.app.task import Context

if TYPE_CHECKING:
    from celery import Task
    from celery.canvas import Signature
    from celery.result import AsyncResult
    from typing_extensions import ParamSpec, TypeVar, Unpack

    from celery_antflow.limits.fairness import Fair
    from celery_antflow.limits.keys import KeySource
    from celery_antflow.limits.merging import Debounce, Unique
    from celery_antflow.limits.needs import OnConflict
    from celery_antflow.limits.shared import RateLimit, Semaphore
    from celery_antflow.tasks.options import OnLeaseLost, SendTo

    # The defaults let users write `self: LimitedTask`.
    _P = ParamSpec("_P", default=...)
    _R_co = TypeVar("_R_co", covariant=True, default=Any)
else:
    from typing import ParamSpec, TypeVar

    _P = ParamSpec("_P")
    _R_co = TypeVar("_R_co", covariant=True)

    class Task(Generic[_P, _R_co]):
        """Users' annotations are evaluated, and an older Celery's `Task` takes no subscript."""


_Q = ParamSpec("_Q")
_V = TypeVar("_V")
_Self_co = TypeVar("_Self_co", covariant=True)


class TaskOptions(TypedDict, total=False):
    """The options of `limited_task` that leave the task's type as it is: ours, then Celery's."""

    app: Any
    call_concurrency: int | None
    call_rate: float | None
    call_rate_burst: float | None
    call_rate_period: float
    concurrency: int | None
    debounce: Debounce | None
    fair: Fair | None
    keep_failed: float | None
    max_deliveries: int | None
    mutex: KeySource | Sequence[KeySource] | None
    on_conflict: OnConflict
    on_lease_lost: OnLeaseLost | None
    ordered: bool
    semaphore: Semaphore | Sequence[Semaphore] | None
    send_to: SendTo | None
    throttle: RateLimit | str | Sequence[RateLimit | str] | None
    unique: bool | KeySource | Unique | None
    wait_timeout: float | None

    acks_late: bool
    acks_on_failure_or_timeout: bool
    autoretry_for: Sequence[type[BaseException]]
    compression: str
    default_retry_delay: float
    dont_autoretry_for: Sequence[type[BaseException]]
    exchange: str
    expires: float | datetime | None
    ignore_result: bool
    lazy: bool
    max_retries: int | None
    name: str
    priority: int | None
    pydantic: bool
    pydantic_context: dict[str, Any] | None
    pydantic_dump_kwargs: dict[str, Any] | None
    pydantic_strict: bool
    queue: str
    rate_limit: str | float | None
    reject_on_worker_lost: bool
    resultrepr_maxsize: int
    retry_backoff: bool | float
    retry_backoff_max: float
    retry_jitter: bool
    retry_kwargs: dict[str, Any]
    routing_key: str
    send_events: bool
    serializer: str
    shared: bool
    soft_time_limit: float | None
    store_eager_result: bool
    store_errors_even_if_ignored: bool
    throws: tuple[type[Exception], ...]
    time_limit: float | None
    track_started: bool
    trail: bool
    typing: bool


class LimitedRequest(Context):
    #: How often this call has raised `Snooze`.
    snoozes: int


class SendOptions(TypedDict, total=False):
    """The options of `apply_async`: a call's own limits, then Celery's."""

    mutex: str | Sequence[str]
    semaphore: Semaphore | Sequence[Semaphore]
    add_to_parent: bool
    argsrepr: str
    compression: str
    connection: Any
    countdown: float | None
    eta: datetime | None
    exchange: Any
    expires: float | datetime | None
    headers: Mapping[str, Any]
    ignore_result: bool
    kwargsrepr: str
    link: Any
    link_error: Any
    priority: int | None
    producer: Any
    publisher: Any
    queue: Any
    retry: bool
    retry_policy: Mapping[str, Any]
    routing_key: str
    serializer: str
    shadow: str | None
    soft_time_limit: float
    task_id: str | None
    time_limit: float


class LimitedTask(Task[_P, _R_co], Generic[_P, _R_co]):
    """A task that `@limited_task` made. It is also the type of `self` under `bind=True`."""

    if TYPE_CHECKING:

        @property
        def request(self) -> LimitedRequest: ...
        def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...
        def si(self, *args: _P.args, **kwargs: _P.kwargs) -> Signature[_R_co]: ...
        def delay(self, *args: _P.args, **kwargs: _P.kwargs) -> AsyncResult[_R_co]: ...
        async def adelay(self, *args: _P.args, **kwargs: _P.kwargs) -> AsyncResult[_R_co]: ...
        def delay_on_commit(self, *args: _P.args, **kwargs: _P.kwargs) -> None: ...
        def delay_many(self, calls: Iterable[Sequence[Any]], /) -> list[AsyncResult[_R_co]]: ...
        def apply_async(
            self,
            args: Sequence[Any] | None = None,
            kwargs: Mapping[str, Any] | None = None,
            *positional_options: Any,
            **options: Unpack[SendOptions],
        ) -> AsyncResult[_R_co]: ...
        async def aapply_async(
            self,
            args: Sequence[Any] | None = None,
            kwargs: Mapping[str, Any] | None = None,
            **options: Unpack[SendOptions],
        ) -> AsyncResult[_R_co]: ...
        def apply_async_on_commit(
            self,
            args: Sequence[Any] | None = None,
            kwargs: Mapping[str, Any] | None = None,
            **options: Unpack[SendOptions],
        ) -> None: ...


class AsyncLimitedTask(LimitedTask[_P, _R_co]):
    """An `async def` task. A direct call is awaited, and a result holds the awaited value."""

    if TYPE_CHECKING:

        def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Coroutine[Any, Any, _R_co]: ...  # type: ignore[override]


class Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[_Q, Coroutine[Any, Any, _V]], /
    ) -> AsyncLimitedTask[_Q, _V]: ...
    @overload
    def __call__(self, function: Callable[_Q, _V], /) -> LimitedTask[_Q, _V]: ...


class BoundDecorator(Protocol[_Self_co]):
    @overload
    def __call__(
        self, function: Callable[Concatenate[_Self_co, _Q], Coroutine[Any, Any, _V]], /
    ) -> AsyncLimitedTask[_Q, _V]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[_Self_co, _Q], _V], /
    ) -> LimitedTask[_Q, _V]: ...


class BatchDecorator(Protocol):
    """The function takes and returns lists, and a sender deals in single values."""

    def __call__(self, function: Callable[..., Any], /) -> LimitedTask: ...
