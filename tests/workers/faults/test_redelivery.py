"""The broker delivers a message again, or drops its connections."""

import pytest

from tests.harness import Proxy, get_all, latch, stays, wait_until
from tests.harness.lines import hold, line_up, parked


def publish(site, task, *arguments):
    """Send a call, and return its result and a function that delivers its message."""
    broker = site.redis.client
    result = task.apply_async(arguments, queue="aside", routing_key="aside")
    message = broker.rpop("aside").replace('"aside"', '"celery"')
    return result, lambda: broker.lpush("celery", message)


@pytest.mark.parametrize("name", ["early", "late"])
def test_a_copy_of_a_running_or_waiting_call_runs_nothing_and_frees_nothing(make_site, name):
    site = make_site("faults", antflow_send_to="broker")
    site.start_workers(2, pool="threads")
    task = getattr(site.tasks, name)
    holder, deliver_holder = publish(site, task, 0, "go")
    waiter, deliver_waiter = publish(site, task, 1)
    deliver_holder()
    site.wait_for_spans(1, "work")
    deliver_waiter()
    parked(waiter)
    for _ in range(2):
        deliver_holder()
        deliver_waiter()
    wait_until(lambda: not site.redis.client.exists("celery", "unacked"))
    stays(lambda: len(site.spans("work")) == 1, 0.5)
    latch().open()
    assert get_all([holder, waiter, task.delay(2)]) == [0, 1, 2]
    assert site.spans("work").order("n") == [0, 1, 2]
    assert site.spans("work").peak() == 1
    site.assert_no_leaks()


def test_a_call_stored_but_never_acked_runs_once(make_site, store, link):
    site = make_site(
        "faults", antflow_send_to="broker", antflow_store_url=store.url, antflow_lease=3
    )
    doomed = site.start_worker(settings={"antflow_store_url": link.url})
    holder = hold(site, site.tasks.late)
    link.drop_replies(1000, b'"enter"')
    waiter = parked(site.tasks.early.delay(1))
    doomed.kill()
    latch().open()
    site.start_worker()
    assert get_all([holder, waiter]) == [0, 1]

    # The broker gives the dead worker's message back only now, after the call has ended.
    assert site.redis.client.hlen("unacked") == 1
    with site.app.connection_for_write(transport_options={"visibility_timeout": 0.1}) as broker:
        broker.default_channel.qos.restore_visible(interval=1)
    wait_until(lambda: not site.redis.client.exists("celery", "unacked"))
    assert site.tasks.early.delay(2).get(timeout=30) == 2
    assert len(site.spans("work", n=1)) == 1
    site.assert_no_leaks()


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_call_keeps_its_permit_while_the_broker_is_away(make_site, make_redis, closing, pool):
    broker = make_redis()
    link = closing(Proxy(broker))
    site = make_site(
        "faults",
        antflow_send_to="broker",
        broker_url=broker.url,
        antflow_store_url=make_redis().url,
    )
    settings = {"antflow_lease": 3}
    worker = site.start_worker(pool=pool, settings={"broker_url": link.url, **settings})
    results = [hold(site, site.tasks.late), *line_up(site.tasks.late, [1, 2])]
    link.cut()
    worker.wait_for_log("Connection to broker lost")
    site.start_worker(pool="solo", settings=settings, queues="other")
    stays(lambda: len(site.spans("work")) == 1, 4)
    link.heal()
    latch().open()
    assert get_all([*results, site.tasks.late.delay(3)], timeout=60) == [0, 1, 2, 3]
    assert site.spans("work").order("n") == [0, 1, 2, 3]
    assert site.spans("work").order("lost") == [False] * 4
    site.assert_no_leaks()


def test_a_call_cancelled_on_connection_loss_runs_again(make_site, make_redis, closing):
    broker = make_redis()
    link = closing(Proxy(broker))
    site = make_site(
        "faults",
        antflow_send_to="broker",
        broker_url=broker.url,
        antflow_store_url=make_redis().url,
        worker_cancel_long_running_tasks_on_connection_loss=True,
    )
    worker = site.start_worker(settings={"broker_url": link.url})
    results = [hold(site, site.tasks.late), *line_up(site.tasks.late, [1])]
    link.cut()
    worker.wait_for_log("Connection to broker lost")
    link.heal()
    site.wait_for_spans(2, "work", n=0)
    latch().open()
    assert get_all(results) == [0, 1]
    assert site.spans("work", completed=True).order("n") == [0, 1]
    site.assert_no_leaks()


def test_prefetched_calls_run_once_after_a_lost_connection(make_site, make_redis):
    broker = make_redis()
    site = make_site(
        "faults",
        antflow_send_to="broker",
        broker_url=broker.url,
        antflow_store_url=make_redis().url,
    )
    worker = site.start_worker(concurrency=1)
    results = [site.tasks.plain.delay(0, "go")]
    site.wait_for_spans(1, "plain")
    results += [site.tasks.plain.delay(1), site.tasks.early.delay(2)]
    worker.wait_for_log(f"[{results[-1].id}] received")

    def has_reconnected():
        for client in broker.client.client_list():
            if client["cmd"] == "brpop" and "Connection to broker lost" not in worker.log:
                broker.client.client_kill_filter(_id=client["id"])
        return worker.log.count("Connected to redis") >= 2

    wait_until(has_reconnected, interval=1)
    latch().open()
    assert get_all([*results, site.tasks.early.delay(3)]) == [0, 1, 2, 3]
    assert sorted(site.spans().order("n")) == [0, 1, 2, 3]
    site.assert_no_leaks()
