"""RabbitMQ as the broker, with the store in Redis."""

import uuid

import pytest
from celery import Celery, chain, chord
from kombu import Exchange, Queue

from celery_antflow import ConfigurationError, Semaphore, apps
from celery_antflow.send.brokers import broker_mark
from celery_antflow.send.destinations import sole_queue
from tests.harness import Proxy, RabbitMQ, get_all, latch, stays, wait_until
from tests.harness.lines import hold, line_up, parked
from tests.workers.busy.helpers import messages_in_broker

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

CHANNEL_PREFETCH = {"broker_transport": "tests.apps.channel_prefetch:Transport"}
QUORUM = {"task_default_queue_type": "quorum", "task_default_exchange_type": "topic"}


@pytest.fixture(scope="module")
def rabbitmq():
    with RabbitMQ() as rabbitmq:
        yield rabbitmq


@pytest.fixture
def open_site(make_site, rabbitmq):
    """Each site has a default queue of its own, since the node outlives it.

    Every call goes through RabbitMQ, even one with a mutex.
    """
    return lambda name="faults", **settings: make_site(
        name,
        broker_url=rabbitmq.url,
        broker_transport_options={"confirm_publish": True},
        task_default_queue=uuid.uuid4().hex,
        antflow_send_to="broker",
        **settings,
    )


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "asyncio"])
def test_a_limit_is_reached_and_never_passed(open_site, pool):
    site = open_site()
    # One worker may get both holders and the plain task, so it needs a third slot.
    site.start_workers(2, pool=pool, concurrency=3)
    results = [site.tasks.pair.delay(n, "go") for n in range(40)]
    site.wait_for_spans(2, "work")
    assert site.tasks.plain.delay(1).get(timeout=30) == 1
    latch().open()
    assert get_all(results) == list(range(40))
    assert len(site.spans("work")) == 40 and site.spans("work").peak() == 2
    site.assert_no_leaks()


def test_limits_for_one_call_travel_in_amqp_headers(open_site):
    site = open_site()
    site.start_worker(concurrency=3)
    plain, db = site.tasks.plain, Semaphore("db", 1)
    holder = plain.apply_async((0, "go"), mutex="ü", semaphore=db)
    site.wait_for_spans(1, "plain")
    waiters = [
        parked(site.app.send_task(plain.name, (1,), mutex="ü")),
        parked(plain.s(2).set(semaphore=db).delay()),
    ]
    latch().open()
    assert get_all([holder, *waiters]) == [0, 1, 2]
    # The waiters share a limit with the holder, and none with each other.
    held, *waited = site.spans("plain")
    assert [span.start >= held.end for span in waited] == [True, True]


def test_a_higher_number_goes_first(open_site):
    site = open_site(task_queue_max_priority=10)
    site.start_worker()
    results = [hold(site)]
    for n, priority in enumerate([None, 1, 9, 5, 9], 1):
        results.append(parked(site.tasks.early.apply_async((n,), priority=priority)))
    latch().open()
    get_all(results)
    assert site.spans("work").order("n") == [0, 3, 5, 4, 2, 1]


def test_a_chord_inside_a_chain(open_site):
    site = open_site()
    site.start_workers(2)
    tasks = site.tasks
    header = [tasks.pair.si(n, 0.1) for n in range(12)]
    result = chain(tasks.early.si(99), chord(header, tasks.collect.s()), tasks.echo.s()).delay()
    assert result.get(timeout=60) == repr(list(range(12)))
    assert site.spans("work").peak() == 2 and len(site.spans("collect")) == 1
    site.assert_no_leaks()


def test_results_go_back_over_rpc(open_site, redis_server):
    site = open_site(result_backend="rpc://", antflow_store_url=redis_server.url)
    site.start_worker()
    results = [hold(site), *line_up(site.tasks.early, [1, 2])]
    latch().open()
    assert get_all(results) == [0, 1, 2]


def test_a_pipeline(open_site):
    site = open_site()
    site.start_workers(2)
    results = site.tasks.pipeline.run(range(10))
    assert [result.value for result in results] == [2 * (n + 100) for n in range(10)]
    assert site.spans("first").peak() == 1 and site.spans("second").peak() == 2
    site.assert_no_leaks()


def test_a_parked_call_goes_to_a_worker_of_the_queue_that_its_topic_matched(open_site):
    site = open_site("topics")
    eu, us = (site.start_worker(queues=queue) for queue in ("eu", "us"))
    keys = ["order.eu.new", "order.us.new", "order.eu.paid.late", "order.us.paid"]

    def send(n):
        return site.tasks.ship.apply_async((n,), exchange="orders", routing_key=keys[n])

    results = [send(0)]
    site.wait_for_spans(1, "ship")
    results += [parked(send(n)) for n in (1, 2, 3)]
    latch().open()
    assert get_all(results) == keys
    assert site.spans("ship").order("worker") == [eu.name, us.name, eu.name, us.name]
    assert site.spans("ship").peak() == 1
    site.assert_no_leaks()


def test_quorum_queues_with_a_line_longer_than_the_prefetch(open_site):
    site = open_site(**QUORUM)
    site.start_worker()
    results = [hold(site, site.tasks.late), *line_up(site.tasks.late, range(1, 20))]
    assert site.tasks.plain.delay(1).get(timeout=30) == 1
    results.append(parked(site.tasks.late.apply_async((20,), countdown=1)))
    latch().open()
    assert get_all(results) == list(range(21))
    assert site.spans("work").order("n") == list(range(21))
    site.assert_no_leaks()


@pytest.mark.parametrize(
    "kind", [{}, QUORUM, CHANNEL_PREFETCH], ids=["classic", "quorum", "channel"]
)
def test_plain_tasks_pass_limited_ones_while_the_store_is_away(open_site, make_redis, kind):
    store = make_redis()
    site = open_site(antflow_store_url=store.url, **kind)
    site.start_worker(concurrency=1)
    store.stop()
    limited = [site.tasks.wide.delay(n) for n in range(40)]
    plain = [site.tasks.plain.delay(n, "go") for n in range(40)]
    site.wait_for_spans(1, "plain")
    # The prefetch of 4 has grown only for the limited calls. A new subscription may add 4 more.
    stays(lambda: messages_in_broker(site) >= 40 - 1 - 2 * 4, 1)
    latch().open()
    assert get_all(plain) == list(range(40))
    store.start()
    assert get_all(limited) == list(range(40))
    assert site.spans("work").order("n") == list(range(40))


def test_a_limited_call_fails_on_a_queue_with_a_single_active_consumer(open_site):
    site = open_site("sole_consumer")
    site.start_worker(pool="threads")
    with pytest.raises(ConfigurationError, match="single active consumer"):
        site.tasks.ship.apply_async(mutex="m").get(timeout=30)
    assert site.tasks.ship.delay().get(timeout=30) == "shipped"


def test_a_topic_sends_a_call_to_the_queue_that_rabbitmq_would(rabbitmq):
    patterns = ["orders.#", "#.paid", "a.#.b", "*", "#", "a.*.b", "#.#", "*.#", "a+", "a#", ""]
    keys = ["orders", "orders.eu", "paid", "a.b", "a..b", "a.x.y.b", "aa", "a+", "a#", ".", ""]
    app = Celery(broker=rabbitmq.url, set_as_current=False)
    exchange = Exchange(uuid.uuid4().hex, "topic")
    queues = [Queue(uuid.uuid4().hex, exchange, pattern) for pattern in patterns]
    with app.connection_for_write(transport_options={"confirm_publish": True}) as connection:
        channel = connection.default_channel
        for key in keys:
            connection.Producer().publish("", exchange=exchange, routing_key=key, declare=queues)
            reached = [it.routing_key for it in queues if it(channel).get(no_ack=True)]
            ours = [it.routing_key for it in queues if sole_queue(app, exchange.name, key, [it])]
            assert ours == reached, key


def test_a_node_is_known_under_another_name_and_told_from_another_node(rabbitmq, redis_server):
    def mark_at(url):
        app = Celery(broker=url, set_as_current=False)
        app.conf.antflow_store_url = redis_server.url
        try:
            return broker_mark(app)
        finally:
            apps.forget(app)

    first = mark_at(rabbitmq.url)
    assert mark_at(rabbitmq.url.replace("127.0.0.1", "localhost")) == first
    with RabbitMQ() as other:
        assert mark_at(other.url) != first


def test_a_call_prefetched_by_a_worker_that_dies_is_not_lost(open_site, closing, redis_server):
    link = closing(Proxy(redis_server))
    site = open_site(antflow_store_url=redis_server.url, antflow_lease=3)
    doomed = site.start_worker(settings={"antflow_store_url": link.url})
    holder = hold(site, site.tasks.late)
    link.drop_replies(1000, b'"enter"')
    stored_but_unacked = parked(site.tasks.early.delay(1))
    link.cut()
    not_stored = site.tasks.early.delay(2)
    doomed.kill()
    latch().open()
    site.start_worker()
    assert get_all([holder, stored_but_unacked, not_stored]) == [0, 1, 2]
    assert site.spans("work").finished().order("n") == [0, 1, 2]
    site.assert_no_leaks()


def test_a_holder_and_its_line_outlive_a_restart_of_the_broker(open_site, rabbitmq):
    site = open_site(antflow_lease=4)
    workers = site.start_workers(2)
    results = [hold(site, site.tasks.late), *line_up(site.tasks.late, [1, 2])]
    rabbitmq.stop()
    stays(lambda: len(site.spans("work")) == 1, 4)
    rabbitmq.start()
    wait_until(lambda: all(worker.log.count("Connected to amqp") == 2 for worker in workers), 90)
    results += line_up(site.tasks.late, [3])
    latch().open()
    assert get_all(results) == [0, 1, 2, 3]
    assert site.spans("work").order("n") == [0, 1, 2, 3]
    assert not any(site.spans("work").order("lost"))
    site.assert_no_leaks()


@pytest.mark.parametrize("pool", ["threads", "gevent", "asyncio"])
def test_a_busy_worker_goes_on_after_it_has_reconnected(open_site, rabbitmq, pool):
    """Celery then raises its prefetch at each ack, from whichever thread has acked."""
    site = open_site(**CHANNEL_PREFETCH)
    with Proxy(rabbitmq) as link:
        url = rabbitmq.url.replace(str(rabbitmq.port), str(link.port))
        worker = site.start_worker(pool=pool, concurrency=12, settings={"broker_url": url})
        results = [site.tasks.wide.delay(n, "go") for n in range(8)]
        site.wait_for_spans(8, "work")
        link.cut()
        worker.wait_for_log("Connection to broker lost")
        results += [(site.tasks.wide if n % 2 else site.tasks.plain).delay(n) for n in range(8, 60)]
        link.heal()
        link.delay(0.05)
        assert get_all(results[8:]) == list(range(8, 60))
        worker.wait_for_log("Prefetch count has been restored")
        latch().open()
        assert get_all(results[:8]) == list(range(8))
        worker.stop()
