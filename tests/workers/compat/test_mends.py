"""Each mend, on Celery's own code, in a state that real workers reach only by chance.

The mends that a real worker can show are in `tests/faults` and `tests/setups`.
"""

import collections
import os
import threading
from types import SimpleNamespace

import pytest
from billiard.pool import RUN, ApplyResult
from celery import Celery
from celery.app import trace
from celery.concurrency import gevent
from celery.concurrency.asynpool import AsynPool
from celery.worker import state
from kombu.asynchronous import Hub
from kombu.common import QoS

from celery_antflow import Snooze
from celery_antflow.compat import pools
from celery_antflow.compat.consumer import set_prefetch_from_this_thread_only
from celery_antflow.compat.coroutines import let_threads_change_request_sets
from celery_antflow.compat.events import EventFilter
from celery_antflow.compat.tracebacks import skip_tracebacks_of
from tests.harness import wait_until


class Process:
    """A pool process as the pool sees it: a pipe that closes when it dies."""

    exitcode = None

    def __init__(self, closing):
        reader, writer = os.pipe()
        self.die = closing(os.fdopen(writer, "wb")).close
        self._popen = SimpleNamespace(sentinel=closing(os.fdopen(reader, "rb")).fileno())


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.close()


@pytest.fixture
def process(closing):
    return Process(closing)


@pytest.fixture
def pool(hub, process):
    """A mended prefork pool that watches one process, and reaps it once it has an exit code."""

    class Processes(AsynPool):
        def __init__(self):
            self._pool, self._state, self._cache, self.synack = [process], RUN, {}, False
            self.outbound_buffer = collections.deque()
            self._active_writers, self._active_writes, self._busy_workers = set(), set(), set()

        def maintain_pool(self):
            self._pool = [each for each in self._pool if each.exitcode is None]

    processes = Processes()
    pool = SimpleNamespace(_pool=processes, flush=processes.flush)
    pools.mend(pool)
    processes._track_child_process(process, hub)
    return pool


def fire_only_reader(hub):
    ((callback, arguments),) = hub.readers.values()
    callback(*arguments)


def test_an_event_that_was_meant_for_its_predecessor_leaves_a_process_watched(pool, hub):
    fire_only_reader(hub)
    assert len(hub.readers) == 1


def test_a_process_is_reaped_that_was_still_dying_at_the_first_look(pool, hub, process):
    process.die()
    fire_only_reader(hub)
    assert pool._pool._pool == [process]
    process.exitcode = -9
    wait_until(lambda: hub.fire_timers() and not pool._pool._pool, 5)


def test_a_reconnect_watches_a_process_that_is_still_dying(pool, hub, process):
    process.die()
    fire_only_reader(hub)
    assert not hub.readers
    pool._pool._track_child_process(process, hub)
    assert list(hub.readers) == [process._sentinel_poll]


def test_a_reconnect_gives_back_a_job_whose_first_process_died(pool, process):
    job = ApplyResult(pool._pool._cache, None)
    job._write_to, process.exitcode = process, -9
    pool._pool.outbound_buffer.append(job)
    pool.flush()
    assert pools.withdraw_if_unsent(pool, job)


def test_a_reconnect_leaves_a_dead_process_to_be_reaped_with_its_result(pool, process):
    ApplyResult(pool._pool._cache, None)
    process.exitcode = -9
    pool.flush()
    assert pool._pool._pool == [process]
    pool._pool.maintain_pool()
    assert pool._pool._pool == []


def test_a_reconnect_keeps_track_of_a_job_that_a_process_has_not_yet_accepted(pool, process):
    job = ApplyResult(pool._pool._cache, None)
    job._write_to, process.inqW_fd = process, 7
    pool.flush()
    assert not pools.withdraw_if_unsent(pool, job)
    assert list(pool._pool._cache.values()) == [job] and pool._pool._busy_workers == {7}


def test_an_idle_gevent_pool_has_its_whole_size():
    pool = gevent.TaskPool(limit=5)
    pool.start()
    assert pools.pool_size(SimpleNamespace(pool=pool, controller=None)) == 5


def test_only_the_consumers_thread_sends_the_broker_a_new_prefetch():
    sent = []
    qos = QoS(lambda **fields: sent.extend(fields.values()), 4)
    set_prefetch_from_this_thread_only(SimpleNamespace(qos=qos))
    qos.value = 8
    pool_thread = threading.Thread(target=lambda: qos.set(qos.value))
    pool_thread.start()
    pool_thread.join()
    assert sent == []
    qos.update()
    assert sent == [8]


@pytest.mark.parametrize("name", ["active_requests", "reserved_requests"])
def test_requests_can_be_listed_while_others_start(name):
    let_threads_change_request_sets()
    requests, first, second = getattr(state, name), threading.Event(), threading.Event()
    requests.add(first)
    listed = [requests.add(second) or each for each in requests]
    assert first in listed and second not in listed


def test_an_event_that_a_thread_sends_during_a_flush_is_not_lost(closing):
    app = closing(Celery(broker="memory://", set_as_current=False, fixups=[]))
    dispatcher = app.events.Dispatcher(closing(app.connection()), buffer_group=["task"])
    consumer = SimpleNamespace(event_dispatcher=dispatcher, update_strategies=lambda: None)
    EventFilter(consumer, lambda event_type, _: event_type)
    sender = threading.Thread(target=dispatcher.send, args=["task-started"])
    published = []

    def publish(events, *_, **__):
        published.extend(event["type"] for event in events)
        if not sender.ident:
            sender.start()
            sender.join(0.2)

    dispatcher._publish = publish
    dispatcher.send("task-received")
    dispatcher.flush()
    sender.join()
    dispatcher.flush()
    assert published == ["task-received", "task-started"]


@pytest.mark.parametrize(("error", "is_formatted"), [(Snooze(1), False), (KeyError(), True)])
def test_only_a_snooze_goes_without_its_traceback(error, is_formatted):
    skip_tracebacks_of(Snooze)
    try:
        raise error
    except Exception:
        assert ("raise error" in trace.ExceptionInfo().traceback) is is_formatted
