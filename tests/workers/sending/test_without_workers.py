"""What a sender does by itself, and what workers make of it when they come up later."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chord, group, signals, states
from celery.result import ResultSet
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_antflow import ConfigurationError, WaitTimeout, control, limited_task, status
from tests.harness import Proxy, get_all, latch, wait_until
from tests.workers.faults.test_parked_messages import signed_site  # noqa: F401 - a fixture


@pytest.fixture
def open_site(make_site):
    # A loaded machine must not look like a store that is away.
    return lambda **settings: make_site("sending", **{"antflow_send_timeout": 30, **settings})


def in_broker(site, queue="celery"):
    return site.redis.client.llen(queue)


def send_fifty():
    from tests.apps import sending

    with ThreadPoolExecutor(5) as threads:
        sent = threads.map(lambda n: sending.by_arguments.delay(n % 5, value=n % 5).id, range(50))
        return list(sent)


def test_racing_senders_make_one_call_for_each_key(open_site):
    site = open_site()
    with ThreadPoolExecutor(4) as threads:
        ids = list(threads.map(lambda _: site.call(send_fifty), range(4)))
    assert ids == [ids[0][:5] * 10] * 4
    assert len(control.list()) == 5 and in_broker(site) == 0
    site.start_worker()
    assert get_all(map(site.app.AsyncResult, ids[0])) == list(range(5)) * 10
    assert len(site.spans("work")) == 5
    site.assert_no_leaks()


def test_policies_apply_from_the_moment_of_sending(open_site):
    site = open_site()
    tasks = site.tasks
    first, last = (
        tasks.direct.delay("k", "first"),
        tasks.direct.apply_async(["k", "last"], priority=9),
    )
    urgent = tasks.direct.apply_async(["k", "urgent"], priority=0)
    skipped, late = tasks.skipping.delay("k"), tasks.impatient.delay("k")
    pairs = [tasks.pair.delay("p", n) for n in range(3)]
    assert status(first.id).message == "Waiting for a worker on queue celery"
    assert (status(urgent.id).limit, status(urgent.id).position) == ("mutex:m-k", 1)
    assert status(pairs[2].id).limit == f"task:{tasks.pair.name}"
    assert in_broker(site) == 0
    site.start_worker()
    get_all([first, last, urgent, *pairs])
    assert site.spans("work", key="k").order("value") == ["first", "urgent", "last"]
    assert isinstance(late.get(timeout=30, propagate=False), WaitTimeout)
    wait_until(lambda: skipped.state == states.REVOKED)
    site.assert_no_leaks()


def test_concurrency_counts_in_the_group_that_runs_the_call(open_site):
    site = open_site()
    results = [site.tasks.pair.delay("before", n, "go") for n in range(3)]
    site.start_worker("--worker-group", "eu", pool="threads", concurrency=4)
    site.wait_for_spans(2, "work")
    results.append(site.tasks.pair.delay("after", 3))
    limit = f"task:{site.tasks.pair.name}[eu]"
    assert status(results[3].id).limit == limit
    wait_until(lambda: status(results[2].id).limit == limit)
    latch().open()
    assert get_all(results) == [0, 1, 2, 3] and site.spans("work").peak() == 2
    site.assert_no_leaks()


def test_the_key_of_a_dead_workers_call_is_freed(open_site):
    site = open_site(antflow_lease=2)
    worker = site.start_worker(pool="threads")
    first = site.tasks.unique.delay("k", 1, "go")
    site.wait_for_spans(1, "work")
    worker.kill()
    second = wait_until(lambda: (sent := site.tasks.unique.delay("k", 2)).id != first.id and sent)
    site.start_worker(pool="threads")
    assert second.get(timeout=30) == 2
    wait_until(lambda: first.state == states.FAILURE)
    site.assert_no_leaks()


def test_the_setting_is_the_default_for_limited_calls_only(open_site):
    site = open_site(antflow_send_to="store")

    @limited_task(app=site.app, mutex="m", send_to="broker", shared=False)
    def opted_out(): ...

    assert status(site.tasks.counted.delay(1).id)
    assert status(site.app.send_task(site.tasks.counted.name, [1]).id)
    assert status(site.tasks.plain.apply_async([1], mutex="m").id)
    assert in_broker(site) == 0
    site.tasks.plain.delay(1), opted_out.delay(), site.app.send_task("unknown.task", mutex="m")
    assert in_broker(site) == 3


@pytest.mark.parametrize(("setting", "brokered"), [(None, 2), ("broker", 7)])
def test_a_call_with_a_mutex_goes_to_the_store_by_default(open_site, setting, brokered):
    site = open_site(
        antflow_send_to=setting,
        task_annotations={"annotated": {"antflow": {"mutex": "m"}}},
        task_routes={"rout*": {"mutex": "m"}},
    )
    tasks = site.tasks

    def work(): ...

    for name in ("annotated", "routed"):
        site.app.task(name=name, shared=False)(work).delay()
    tasks.direct.delay("k"), tasks.plain.apply_async([1], mutex="m")
    tasks.plain.apply_async([1], headers={"antflow_mutex": "m"})
    tasks.counted.delay(1), tasks.brokered.delay("k")
    tasks.ordered.delay("k"), tasks.unique.delay("k")
    assert (in_broker(site), len(control.list())) == (brokered, 9 - brokered)


def test_joining_never_leaves_a_sender_worse_off(open_site):
    site = open_site()
    task = site.tasks.unique
    ahead = task.apply_async(["ahead", 0], priority=3)
    first = task.apply_async(["k", 1], countdown=3600, expires=1, priority=9, ignore_result=True)
    expired_at = time.monotonic() + 1
    second = task.apply_async(["k", 2], priority=0)
    third = task.apply_async(["k", 3], countdown=3600, ignore_result=True)
    assert first.id == second.id == third.id
    # What the call cannot take on makes a call of its own, which a like send joins.
    others = [{"mutex": "m"}, {"time_limit": 99}]
    ids = [task.apply_async(["k", 4], priority=6, **options).id for options in others * 2]
    assert ids[:2] == ids[2:] and len({first.id, *ids}) == 3
    wait_until(lambda: time.monotonic() > expired_at)
    site.start_worker(pool="threads", concurrency=1)
    assert get_all([second, ahead, *map(site.app.AsyncResult, ids)]) == [1, 0, 4, 4, 4, 4]
    assert site.spans("work").order("value") == [1, 0, 4, 4]


def test_a_revoke_frees_a_key_with_no_worker_up(open_site):
    site = open_site()
    task = site.tasks.unique
    signatures = [task.s(key) for key in "abc"]
    signatures[2].stamp(batch="r1")
    old = [signature.delay() for signature in signatures]
    ResultSet(old[:2]).revoke()
    site.app.control.revoke_by_stamped_headers({"batch": "r1"})
    assert not {task.delay(key).id for key in "abc"} & {result.id for result in old}


def test_delay_many_takes_few_round_trips(open_site):
    site = open_site()
    tasks, redis = site.tasks, site.redis
    tasks.counted.delay_many([(-1,)])
    redis.client.config_resetstat()
    results = tasks.counted.delay_many((n,) for n in range(130))
    assert (redis.scripts_run().calls, in_broker(site)) == (3, 0)
    merged = tasks.unique.delay_many([("a", 1), ("b", 2), ("a", 3)])
    assert merged[0].id == merged[2].id != merged[1].id
    with pytest.raises(TypeError, match="a tuple of arguments for each call"):
        tasks.direct.delay_many([("k", 0), ("k" * 2000, 1), ("k", 2), "k"])
    assert len(tasks.brokered.delay_many([("other", 3)])) == 1 and in_broker(site) == 2
    site.start_worker(pool="threads")
    assert get_all([*results, *merged]) == [*range(130), 1, 2, 1]
    assert site.wait_for_spans(2, "work", key="k").order("value") == [0, 2]


def test_a_group_of_one_task_takes_few_round_trips(open_site):
    site = open_site()
    tasks, redis = site.tasks, site.redis
    tasks.direct.delay("first")
    redis.client.config_resetstat()
    listed = group([tasks.direct.s("k", n) for n in range(130)]).delay()
    assert (redis.scripts_run().calls, in_broker(site)) == (3, 0)

    def one_at_a_time():
        for n in range(9):
            assert len(control.list(count=200)) >= 131 + n - 3  # Celery reads a few ahead.
            yield tasks.direct.s("lazy", n)

    lazy = group(one_at_a_time()).delay()
    mixed = group([tasks.direct.s("mixed", 1), tasks.brokered.s("other", 2)]).delay()
    assert in_broker(site) == 1
    joined = chord([tasks.direct.s("header", n) for n in range(3)])(tasks.counted.s())
    site.start_worker(pool="threads")
    assert get_all([*listed, *lazy, *mixed]) == [*range(130), *range(9), 1, 2]
    assert get_all([joined]) == [[0, 1, 2]]
    assert site.wait_for_spans(130, "work", key="k").order("value") == list(range(130))


def test_only_a_route_to_one_known_queue_goes_to_the_store(open_site):
    site = open_site()
    topics = Exchange("topics", type="topic")
    site.app.conf.task_queues = [
        Queue("celery"),
        Queue("eu", topics, "eu.#"),
        Queue("urgent", topics, "*.urgent"),
        Broadcast("everyone"),
    ]

    def queue_of(**options):
        found = status(site.tasks.direct.apply_async(["k"], **options).id)
        return found and found.queue

    assert queue_of(queue="new") == "new"
    assert queue_of(exchange="topics", routing_key="eu.paris") == "eu"
    assert queue_of(exchange="topics", routing_key="eu.urgent") is None
    assert queue_of(queue="everyone") is None


def test_signals_and_the_sent_event_follow_a_send(open_site):
    site = open_site(task_send_sent_event=True)
    published = []

    def before(headers, **_):
        headers["colour"] = "blue"

    def after(headers, **_):
        published.append(headers["id"])

    signals.before_task_publish.connect(before)
    signals.after_task_publish.connect(after)
    with site.redis.client.pubsub(ignore_subscribe_messages=True) as events:
        events.psubscribe("*task.sent")
        events.get_message(timeout=30)
        first, _ = site.tasks.unique.delay("k"), site.tasks.unique.delay("k")
        described = site.tasks.describe.delay(1)
        site.redis.client.publish("end/task.sent", "end")
        heard = list(iter(lambda: wait_until(events.get_message)["data"], "end"))
    assert len(heard) == 2 and published[::2] == [first.id, described.id]
    site.start_worker(pool="threads")
    assert described.get(timeout=30) == [1, "celery", "blue"]


def test_a_call_with_a_bad_key_fails_on_a_worker_as_it_does_through_the_broker(open_site, caplog):
    site = open_site()
    result = site.tasks.unique.delay("k" * 2000)
    assert in_broker(site) == 1 and "the bound is 1,024" in caplog.text
    site.start_worker(pool="threads")
    assert isinstance(result.get(timeout=30, propagate=False), ConfigurationError)


def test_a_debounced_call_is_signed_like_any_other(signed_site, open_site):  # noqa: F811
    own_servers = ("broker_url", "result_backend")
    site = open_site(**{k: v for k, v in signed_site.settings.items() if k not in own_servers})
    results = [site.tasks.debounced.delay("k", n) for n in range(2)]
    assert in_broker(site) == 0
    site.start_worker(pool="threads")
    assert get_all(results) == [1, 1]


def test_only_the_first_send_waits_for_a_frozen_store(open_site, make_redis, closing, caplog):
    store = make_redis()
    site = open_site(antflow_store_url=store.url, antflow_send_timeout=2)
    task = site.tasks.direct
    results = [task.delay("k", 0)]
    store.freeze()
    results.append(task.delay("k", 1))
    began = time.monotonic()
    results += [task.delay("k", n) for n in range(2, 10)]
    results += task.delay_many(("k", n) for n in range(10, 20))
    assert time.monotonic() - began < 18, "each send waited for the time-out"
    assert in_broker(site) == 19
    [warning] = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert "through the broker" in warning.getMessage()
    store.thaw()
    wait_until(lambda: status(task.delay("back").id))
    site.start_worker(pool="threads")
    assert get_all(results) == list(range(20))
    site.assert_no_leaks()
    assert len(site.spans("work", key="k")) == 20


def test_a_sender_with_no_store_uses_the_broker(open_site, caplog):
    site = open_site(antflow_store_url="nonsense://")
    site.tasks.unique.delay("k"), site.tasks.unique.delay("k")
    assert in_broker(site) == 2 and caplog.text.count("through the broker") == 1


def test_a_lost_reply_never_makes_two_calls(open_site, make_redis, closing):
    store = make_redis()
    proxy = closing(Proxy(store))
    site = open_site(antflow_store_url=proxy.url)
    task, client = site.tasks.direct, site.redis.client
    results = [task.delay("k", 0)]
    proxy.drop_replies(1, b"m-k")
    results.append(task.delay("k", 1))
    assert (proxy.dropped, in_broker(site)) == (1, 0)
    proxy.drop_replies(2, b"m-k")
    results.append(task.delay("k", 2))
    # The copy is held up in the broker until the call itself has ended.
    client.rename("celery", "held-up")
    site.start_worker(pool="threads", settings={"antflow_store_url": store.url})
    assert get_all(results) == [0, 1, 2]
    site.assert_no_leaks()
    client.rename("held-up", "celery")
    assert site.tasks.brokered.delay("k", 3).get(timeout=30) == 3
    assert site.spans("work").order("value") == [0, 1, 2, 3]
