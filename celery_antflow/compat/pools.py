"""One way to ask any of Celery's pools about its size and its jobs.

A *handle* is what `Request.execute_using_pool` returns. Each kind of pool has its own.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Callable
from typing import Any

import billiard
from billiard.pool import ApplyResult
from celery.concurrency.asynpool import AsynPool

from celery_antflow.compat import prefork
from celery_antflow.errors import ConfigurationError

_SUPPORTED = ("prefork", "thread", "gevent", "solo")


@functools.cache
def kind_of(pool_class: type) -> str:
    """Return which supported pool this is or derives from. Raises for any other pool."""
    if getattr(pool_class, "is_asyncio", False):
        return "asyncio"
    # By name, since importing a green pool's module imports its library.
    for base in pool_class.__mro__:
        package, _, kind = base.__module__.rpartition(".")
        if package == "celery.concurrency" and kind in _SUPPORTED:
            return kind
    raise ConfigurationError(
        f"Limits cannot be enforced on the pool {pool_class.__module__}:{pool_class.__name__}. "
        "Use --pool=prefork, threads, gevent or solo, worker_pool='celery_antflow:AsyncioPool', "
        "or a subclass of one of those."
    )


def mend(pool: Any) -> None:
    """Apply the mends that this pool needs. Call it once, after the pool has started."""
    processes = pool._pool
    if isinstance(processes, AsynPool):
        prefork.look_until_reaped(processes)
        prefork.ignore_events_of_living_processes(processes)
        prefork.watch_unreaped_processes_again(processes)
        prefork.reap_after_reconnects(pool)
        prefork.mark_buffered_jobs_as_unsent(pool)
        prefork.finish_writes_before_closing(processes)


def spawns_processes(pool: Any) -> bool:
    """Tell whether the pool's processes start as fresh interpreters, as they do on macOS."""
    forks = pool.forking_enable and billiard.get_start_method() == "fork"
    return kind_of(pool.__class__) == "prefork" and not forks


def pool_size(consumer: Any) -> int:
    """Return how many tasks the pool can run at once, counting what an autoscaler would add."""
    # During a shutdown the gate still runs after the pool has stopped, to report the last calls.
    if not consumer.pool.active:
        return 0
    if autoscaler := getattr(consumer.controller, "autoscaler", None):
        return int(autoscaler.max_concurrency)
    pool = consumer.pool
    # Mend for Celery 5.5 and 5.6, where a green pool's `num_processes` counts only busy greenlets.
    return int(pool._pool.size if pool.is_green else pool.num_processes)


def is_prefork_job(handle: object) -> bool:
    return isinstance(handle, ApplyResult)


def is_killed_greenlet(outcome: object) -> bool:
    """Mend for Celery 5.5 to 5.7, whose gevent pool reports a task that it killed as a success.

    Celery would then ack the unfinished call.
    """
    return outcome == (False, None, None)


def can_tell_when_done(handle: object) -> bool:
    """True for the handle of a thread, a coroutine or a greenlet."""
    return hasattr(handle, "f") or hasattr(handle, "link")


def call_when_done(handle: Any, callback: Callable[[Any], None]) -> None:
    if hasattr(handle, "f"):  # the future of the threads pool or the asyncio pool
        handle.f.add_done_callback(callback)
    else:
        handle.link(callback)


def stopper_of(pool: Any, handle: Any, *, may_clean_up: bool) -> Callable[[], None] | None:
    """Return a function that kills the running call from any thread, if that can be done now.

    With `may_clean_up` a pool process gets to run its `finally` blocks, as the others always do.
    """
    if is_prefork_job(handle) and may_clean_up:
        pids = handle.worker_pids()
        return functools.partial(pool.terminate_job, pids[0], signal.SIGTERM) if pids else None
    if is_prefork_job(handle):
        process = process_of(pool, handle)
        return None if process is None else functools.partial(_kill, process)
    if hasattr(handle, "abort"):  # a job of the asyncio pool
        return functools.partial(handle.abort)
    if hasattr(handle, "kill") and hasattr(handle, "parent"):  # a greenlet
        kill = functools.partial(handle.kill, block=False)
        return functools.partial(handle.parent.loop.run_callback_threadsafe, kill)
    return None


def _kill(process: Any) -> None:
    with contextlib.suppress(ProcessLookupError):
        if process.exitcode is None:
            os.kill(process.pid, signal.SIGKILL)


def process_of(pool: Any, job: Any) -> Any:
    """Return the pool process that has the job, if it is known and has not been reaped."""
    pids = job.worker_pids()
    if not pids:
        return job._write_to
    return pool._pool._process_by_pid(pids[0])[0] if pool._pool else None


def write_jobs_now(pool: Any, hub: Any) -> None:
    """Give idle pool processes their jobs, which would otherwise wait for a poll of their pipes."""
    processes = pool._pool if pool.uses_semaphore else None
    if isinstance(processes, AsynPool) and processes.outbound_buffer and pool.active:
        idle = processes._all_inqueues - processes._busy_workers - processes._active_writes
        hub.consolidate_callback(list(idle)[: len(processes.outbound_buffer)])


def withdraw_if_unsent(pool: Any, job: Any) -> bool:
    """After the event loop has stopped, take back a job that no process was given.

    Returns False for any other job, and makes the pool track that one again. That is a mend for
    Celery 5.5 to 5.7. On a reconnect, 5.6 and 5.7 forget every job that they have not seen
    accepted, and 5.5 forgets all jobs, though a job that was written to a process still runs.
    """
    if job.ready():
        return False
    if job._write_to is None and not job.accepted():
        job.discard()
        return True
    job._cache[job._job] = job
    if job._write_to is not None and pool._pool and job._write_to.exitcode is None:
        pool._pool._busy_workers.add(job._write_to.inqW_fd)
    return False
