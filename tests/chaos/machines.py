"""What faults are done to. Each fault is a method, which heals before it returns."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
from kombu.exceptions import OperationalError

from tests.chaos import journal
from tests.harness import Proxy, wait_until

POOL_SIZE = 6

#: Every worker consumes the first. Each machine also has a queue of its own name.
DEFAULT_QUEUE, PREFORK_QUEUE = "celery", "prefork"


class Link:
    """One client's way to the store."""

    def __init__(self, store):
        self.proxy = Proxy(store)

    def cut_link(self, seconds):
        self.proxy.cut()
        self._heal_after(seconds)

    def stall_link(self, seconds):
        self.proxy.stall()
        self._heal_after(seconds)

    def delay_replies(self, seconds):
        self.proxy.delay(0.1)
        self._heal_after(seconds)

    def drop_replies(self, seconds):
        # Every script names a key, whether it runs by EVALSHA or as a function.
        self.proxy.drop_replies(3, b"antflow:{")
        self._heal_after(min(seconds, 2))

    def _heal_after(self, seconds):
        time.sleep(seconds)
        self.proxy.heal()


class Machine(Link):
    """A place where one worker runs at a time."""

    def __init__(self, name, site, store, pool):
        super().__init__(store)
        self.name, self._site, self.pool = name, site, pool
        self._generation = 0

    def start(self):
        self._generation += 1
        self._queues = [self.name, DEFAULT_QUEUE]
        if self.pool == "prefork":
            self._queues.append(PREFORK_QUEUE)
        self.worker = self._site.start_worker(
            "--loglevel=WARNING",
            name=f"{self.name}-{self._generation}",
            pool=self.pool,
            concurrency=POOL_SIZE,
            queues=self._queues,
            settings={"antflow_store_url": self.proxy.url},
            wait=False,
        )
        journal.write("worker", worker=self.worker.name, queues=self._queues)

    def wait_ready(self):
        self.worker.wait_for_log("chaos worker ready", timeout=120)

    def _replace(self):
        self.worker.kill()
        self.start()
        self.wait_ready()

    def kill_child(self, _):
        # Which child it is cannot be seeded in any useful way: they take calls as they come.
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            for pid in self.worker.child_pids()[:2]:
                os.kill(pid, signal.SIGKILL)

    def crash(self, _):
        """Not a fault that is planned: the worker has ended by itself, and is started again."""
        last_error = self.worker.log.rpartition("Unrecoverable error: ")[2]
        self._replace()
        # Celery 5.7 can die so when a Redis broker goes away, with or without limits.
        is_celerys = last_error.startswith("AttributeError") and "_connparams" in last_error
        assert is_celerys, last_error[-200:]

    def kill_worker(self, _):
        self._replace()

    def stop_warm(self, _):
        self.worker.stop(wait=False)
        self._replace_once_stopped()

    def stop_cold(self, _):
        self.worker.stop_cold(wait=False)
        self._replace_once_stopped()

    def _replace_once_stopped(self):
        try:
            self.worker.wait(120)
        except subprocess.TimeoutExpired:
            # Celery answers this signal with the stack of every thread.
            self.worker.signal(signal.SIGUSR1)
            self.worker.wait_for_log("LOCAL VARIABLES")
            print(f"--- {self.worker.name} would not stop ---\n{self.worker.log[-60_000:]}")
            raise
        self._replace()

    def freeze(self, seconds):
        self.worker.freeze()
        time.sleep(seconds)
        self.worker.thaw()

    def cancel_consumer(self, seconds):
        """The worker stops consuming its shared queues for a while."""
        control = self._site.app.control
        cancelled_at = {queue: self._cancel(queue) for queue in self._queues[1:]}
        time.sleep(seconds)
        for queue, since in cancelled_at.items():
            journal.write("cancelled", worker=self.worker.name, queue=queue, since=since)
            self._command(control.add_consumer, queue)

    def _cancel(self, queue):
        """Return a time at which the worker no longer consumed the queue."""
        control = self._site.app.control

        def is_cancelled():
            # Celery replies to the command first, and cancels in a later pass of its loop.
            self._command(control.cancel_consumer, queue)
            active = self._command(control.broadcast, "active_queues")
            return all(each["name"] != queue for each in active or ())

        wait_until(is_cancelled, timeout=120)
        return time.monotonic()

    def _command(self, command, argument):
        """Return the worker's reply, or None if it has died.

        A restart of the broker can lose a command or a reply, so it is sent until it is answered.
        """
        errors = OperationalError, *self._site.app.connection().connection_errors
        replies = []

        def is_answered():
            with contextlib.suppress(*errors):
                replies.extend(
                    command(argument, destination=[self.worker.name], reply=True, timeout=3)
                )
            return replies

        wait_until(lambda: not self.worker.alive or is_answered(), timeout=120, interval=0.2)
        return replies[0][self.worker.name] if replies else None

    def poison_worker(self, load):
        """Send a call that kills its whole worker, and replace the worker until that call ends."""
        task_id = f"worker_killer-{self.worker.name}"
        load.send_call("worker_killer", (0, 0), {}, self.name, task_id=task_id)
        while task_id in load.open_calls:
            since, worker = time.monotonic(), self.worker
            wait_until(lambda: task_id not in load.open_calls or not self.worker.alive, timeout=120)
            if not worker.alive:
                self._replace()
                journal.write("fault", kind="poisoned", worker=worker.name, since=since)


class Servers:
    def __init__(self, store, broker, lease):
        self._store, self._broker, self._lease = store, broker, lease

    def restart_store(self, seconds):
        self._store.kill()
        time.sleep(seconds / 2)
        self._store.start()

    def store_outage(self, load):
        """The store is away for longer than a lease, under a call that has nothing exclusive."""
        with self._enduring_call(load):
            self.restart_store(2.4 * self._lease)

    def wipe_store(self, load):
        with self._enduring_call(load):
            load.expect_losses()
            since = time.monotonic()
            self._store.client.flushall()
            journal.write("wiped", since=since)

    @contextlib.contextmanager
    def _enduring_call(self, load):
        call = f"enduring-{load.sends}"
        load.send_call("enduring", (), {}, PREFORK_QUEUE, task_id=call)
        # Another fault may cost the call its life before it begins.
        with contextlib.suppress(AssertionError):
            wait_until(journal.mark(f"{call} has begun").exists, timeout=2 * self._lease)
        try:
            yield
        finally:
            journal.mark(f"{call} may end").touch()

    def flush_scripts(self, _):
        self._store.forget_scripts()

    def restart_broker(self, _):
        self._broker.restart()
