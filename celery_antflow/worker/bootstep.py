"""The bootstep that puts the gate in a worker, and the worker's flags."""

from __future__ import annotations

import atexit
import dataclasses
import logging
import time
from typing import Any

import click
from celery import bootsteps

from celery_antflow.apps import store_for
from celery_antflow.compat import pools
from celery_antflow.compat.check import check
from celery_antflow.compat.consumer import (
    after_queue_changes,
    divert_requests,
    set_prefetch_from_this_thread_only,
    skip_rate_limits,
)
from celery_antflow.compat.shutdown import is_cold_shutdown
from celery_antflow.errors import ConfigurationError
from celery_antflow.store.leases.identity import become_worker, cease_to_be_worker
from celery_antflow.tasks.setup import check_tasks
from celery_antflow.worker.cold_shutdown import ColdShutdown
from celery_antflow.worker.dispatch.task_rates import is_paced_at_start
from celery_antflow.worker.gate import Gate
from celery_antflow.worker.intake.start_up import check_servers

logger = logging.getLogger("celery_antflow")

FLAGS = (
    click.Option(
        ["--max-concurrent-executions"],
        type=click.IntRange(min=1),
        help="The most tasks that run on this worker at once, limited or not.",
    ),
    click.Option(["--worker-group"], help="The group of workers over which concurrency= counts."),
)

_SECONDS_TO_FLUSH = 5


class GateStep(bootsteps.StartStopStep):
    """It starts and stops with each connection to the broker. The lease outlasts them."""

    label = "antflow"
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        flags = {flag.name: options[flag.name] for flag in FLAGS if options.get(flag.name or "")}
        try:
            check()
            self.settings = dataclasses.replace(store_for(consumer.app).settings, **flags)
            check_tasks(consumer.app, consumer.controller.pool_cls)
            check_servers(consumer.app)
        except ConfigurationError as error:
            raise SystemExit(f"celery-antflow: {error}") from None
        # Before the pool forks, so that its processes share the identity and the lease's validity.
        worker = become_worker(consumer.hostname, self.settings.worker_group)
        self.gate = Gate(consumer, store_for(consumer.app), self.settings, worker)
        self._has_started = False
        consumer.antflow = self
        divert_requests(consumer, self.gate.submit)
        skip_rate_limits(consumer, is_paced_at_start)
        after_queue_changes(consumer, self._follow_queues)

    def start(self, consumer: Any) -> None:
        set_prefetch_from_this_thread_only(consumer)
        if not self._has_started:
            self._has_started = True
            pools.mend(consumer.pool)
            ColdShutdown(consumer, self.gate).take_over_signals()
            self.gate.start()
            logger.info("Limits are kept in %s", self.settings.safe_url)
        if not consumer.hub:
            self.gate.open()
            self.gate.driver.wake()

    def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
        with self.gate.driver.lock:
            self.gate.driver.attach(hub)
            self.gate.open()

    def stop(self, consumer: Any) -> None:
        self.gate.close()

    def shutdown(self, consumer: Any) -> None:
        """Called once the pool has stopped, though a cold shutdown cannot stop its threads."""
        self.gate.close()
        if not self._give_up_lease():
            atexit.register(self._give_up_lease)

    def info(self, consumer: Any) -> dict[str, Any]:
        return {
            "antflow": {
                "max_concurrent_executions": self.gate.slots.cap,
                "running": len(self.gate.slots),
                "worker_group": self.settings.worker_group,
                "namespace": self.settings.namespace,
                "store": self.settings.safe_url,
                "lease": self.settings.lease,
                "lease_id": self.gate.lease.id,
                "is_lease_good": self.gate.lease.is_good,
            }
        }

    def _give_up_lease(self) -> bool:
        gate = self.gate
        if gate.lease.is_closed:
            return True
        if gate.slots.has_limited_code_running:
            return False
        start = time.monotonic()
        while self._has_started and time.monotonic() < start + self._seconds_to_flush():
            gate.driver.turn_now()
            if gate.is_flushed:
                break
            time.sleep(0.01)
        gate.driver.close()
        if self._has_started:
            gate.exchanges.client.close()
        cease_to_be_worker()
        return True

    def _seconds_to_flush(self) -> float:
        # Unless the store hears that a call has ended, it takes the call for lost.
        if self.gate.exchanges.has_untold_leaves and not is_cold_shutdown():
            return max(_SECONDS_TO_FLUSH, self.settings.lease / 2)
        return _SECONDS_TO_FLUSH

    def _follow_queues(self) -> None:
        if session := self.gate.session:
            session.routes.refresh()
            self.gate.driver.wake()
