"""The pool as Celery's worker sees it: its slots, time limits, and shutdown."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from celery.concurrency.base import BasePool
from celery.exceptions import Reject, TimeLimitExceeded

from celery_antflow.aio import event_loop, lifespan, lifespan_steps
from celery_antflow.aio.client import methods
from celery_antflow.aio.coroutine_run import SECONDS_TO_CLEAN_UP
from celery_antflow.aio.pool.job import Callbacks, Job, watch_function
from celery_antflow.aio.pool.threads import TracerThreads
from celery_antflow.aio.pool.watchdog import Watchdog
from celery_antflow.aio.threads import Threads
from celery_antflow.compat import stacks
from celery_antflow.compat.coroutines import let_threads_change_request_sets
from celery_antflow.compat.shutdown import is_cold_shutdown
from celery_antflow.errors import ConfigurationError
from celery_antflow.limits import checks
from celery_antflow.tasks.coroutines import adopt_async_task, is_async, prepare_for_coroutines

logger = logging.getLogger("celery_antflow")

_DEFAULT_FUNCTION_THREADS = 32
# They spend their time waiting for the result backend and the broker.
_TRACER_THREADS = 8
_SECONDS_BETWEEN_LOOKS_AT_SHUTDOWN = 0.02
_SETTINGS_OF_CHILDREN = {
    "maxtasksperchild": "worker_max_tasks_per_child",
    "max_memory_per_child": "worker_max_memory_per_child",
}


class AsyncioPool(BasePool):
    """Runs `async def` tasks on one event loop, and plain functions on threads beside it.

    Choose it with `app.conf.worker_pool = "celery_antflow:AsyncioPool"`. The worker's
    `--concurrency` is how many calls it runs at once.
    """

    __module__ = "celery_antflow"  # `inspect stats` shows the name that users write.

    is_asyncio = True
    body_can_be_buffer = True
    signal_safe = False
    limit: int

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._functions = Threads(_function_threads(self.app), "antflow-function")
        self._tracers = TracerThreads(_TRACER_THREADS)
        # Timers are not on the tasks' loop, so that they fire while a coroutine blocks it.
        self._timers = event_loop.LoopThread("antflow-timers")
        self._async_tasks: set[str] = set()
        #: The jobs that have a slot, and those that wait for one, with what starts each.
        self._in_slots: dict[Future[None], Job] = {}
        self._waiting: deque[tuple[Job, Callable[[], None]]] = deque()
        self._lock = threading.RLock()
        self._hub: Any = None
        self._hub_reader, self._hub_writer = socket.socketpair()
        self._hub_writer.setblocking(False)

    def on_start(self) -> None:
        self._warn_of_ignored_settings()
        let_threads_change_request_sets()
        prepare_for_coroutines()
        methods.threads_may_wait = True
        for name, task in self.app.tasks.items():
            adopt_async_task(task, despite_own_call=True)
            watch_function(task)
            if is_async(task):
                self._async_tasks.add(name)
        thread = event_loop.shared_thread()
        thread.loop.set_default_executor(ThreadPoolExecutor(self._functions.size, "asyncio"))
        self._timers.start()
        Watchdog(thread, self._timers.loop).start()
        lifespan_steps.open_here()

    def register_with_event_loop(self, hub: Any) -> None:
        self._hub = hub
        hub.add_reader(self._hub_reader, self._hub_reader.recv, 65536)

    def on_apply(
        self,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        accept_callback: Any,
        callback: Any,
        error_callback: Any,
        timeout_callback: Any,
        soft_timeout: float | None = None,
        timeout: float | None = None,
        **_: Any,
    ) -> Job | None:
        if not self.active:
            return None
        name = args[0]
        job = Job(
            self.app.tasks[name],
            functools.partial(target, *args, **kwargs),
            Callbacks(accept_callback, callback, error_callback, timeout_callback),
            is_async=name in self._async_tasks,
        )
        soft = soft_timeout or self.options.get("soft_timeout")
        hard = timeout or self.options.get("timeout")
        # A callback that held the job would keep its message in memory until a garbage collection.
        job.f.add_done_callback(self._on_job_end)
        self._waiting.append((job, functools.partial(self._on_job_start, job, soft, hard)))
        self._fill_slots()
        return job

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        """All calls have the same pid. Celery goes on to call `terminate` on the job itself."""

    def grow(self, n: int = 1) -> None:
        self.limit += n
        self._fill_slots()

    def shrink(self, n: int = 1) -> None:
        if n > self.limit:
            raise ValueError(f"The pool has {self.limit} slots, so it cannot lose {n}.")
        self.limit -= n

    def flush(self) -> None:
        """Give up the jobs that have not started. The broker will deliver them again."""
        with self._lock:
            jobs = [*(job for job, _ in self._waiting), *self._in_slots.values()]
            self._waiting.clear()
        for job in jobs:
            job.withdraw()

    def on_stop(self) -> None:
        self.close()
        self.flush()
        while self._in_slots and not is_cold_shutdown():
            time.sleep(_SECONDS_BETWEEN_LOOKS_AT_SHUTDOWN)
            if self._hub:
                # Without its heartbeats, RabbitMQ would deliver the running calls again.
                self._hub.fire_timers()
        self.on_terminate()

    def on_terminate(self) -> None:
        self.flush()
        for job in self._in_slots.copy().values():
            # For this error Celery stores no result, and an `acks_late` call is delivered again.
            job.stop(Reject("The worker is shutting down.", requeue=True))
        self._wait_for_cancelled_coroutines()
        lifespan.close()
        if not self._in_slots and self._timers.is_alive():
            self._functions.close()
            self._tracers.close()
            self._timers.stop()
            self._timers.join()

    @property
    def info(self) -> dict[str, Any]:
        return {
            **super().info,
            "running": len(self._in_slots),
            "threads": self._functions.started,
            "max-threads": self._functions.size,
        }

    def _warn_of_ignored_settings(self) -> None:
        for option, setting in _SETTINGS_OF_CHILDREN.items():
            if self.options.get(option):
                logger.warning(
                    "%s has no effect: AsyncioPool has no child processes to replace.", setting
                )

    def _fill_slots(self) -> None:
        # The gate never gives the pool more than its size, but a worker without `install` does.
        with self._lock:
            while self._waiting and len(self._in_slots) < self.limit:
                job, on_start = self._waiting.popleft()
                if not job.f.done():
                    self._in_slots[job.f] = job
                    threads = self._tracers if job.shares_thread else self._functions
                    threads.submit(functools.partial(job.run, on_start))

    def _on_job_start(self, job: Job, soft: float | None, hard: float | None) -> None:
        self._wake_hub()
        if soft or hard:
            self._timers.loop.call_soon_threadsafe(self._set_time_limits, job, soft, hard)

    def _on_job_end(self, done: Future[None]) -> None:
        with self._lock:
            self._in_slots.pop(done, None)
        self._fill_slots()
        self._wake_hub()

    def _wake_hub(self) -> None:
        """Celery leaves acks and events for its main thread, which may be asleep for seconds."""
        if self._hub:
            with contextlib.suppress(BlockingIOError):
                self._hub_writer.send(b"!")

    def _set_time_limits(self, job: Job, soft: float | None, hard: float | None) -> None:
        loop = asyncio.get_running_loop()
        for seconds, on_limit in ((soft, self._on_soft_limit), (hard, self._on_hard_limit)):
            if seconds:
                timer = loop.call_later(seconds, on_limit, job, seconds)
                job.f.add_done_callback(functools.partial(self._cancel_timer, timer))

    def _cancel_timer(self, timer: asyncio.TimerHandle, _: object) -> None:
        with contextlib.suppress(RuntimeError):  # The last job's end has let the pool stop.
            self._timers.loop.call_soon_threadsafe(timer.cancel)

    # Celery's handlers use the result backend, and Django refuses that in a loop's thread.
    def _on_soft_limit(self, job: Job, seconds: float) -> None:
        if job.raise_soft_limit(seconds):
            self._tracers.submit(functools.partial(job.report_soft_limit, seconds))

    def _on_hard_limit(self, job: Job, seconds: float) -> None:
        if job.stop(TimeLimitExceeded(seconds)):
            self._tracers.submit(functools.partial(job.report_hard_limit, seconds))

    def _wait_for_cancelled_coroutines(self) -> None:
        """Wait for as long as they keep ending. Only a blocked loop keeps them from that."""
        left_before, deadline = 0, 0.0
        while left := sum(job.shares_thread for job in self._in_slots.copy().values()):
            if left != left_before:
                left_before, deadline = left, time.monotonic() + SECONDS_TO_CLEAN_UP + 1
            elif time.monotonic() > deadline:
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS_AT_SHUTDOWN)


def _function_threads(app: Any) -> int:
    """Check that the pool can run here, and return `antflow_pool_threads`."""
    threads = app.conf.get("antflow_pool_threads")
    try:
        if not stacks.can_be_carried():
            raise ConfigurationError("AsyncioPool cannot run while USE_FAST_LOCALS is set.")
        if threads is None:
            return _DEFAULT_FUNCTION_THREADS
        return int(checks.count(threads, "antflow_pool_threads"))
    except ConfigurationError as error:
        raise SystemExit(f"celery-antflow: {error}") from None
