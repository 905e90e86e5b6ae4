"""Each family's totals and index: right, and cheap to read."""

import pytest

from celery_antflow.limits.needs import Need
from celery_antflow.monitor.views import LimitStatus
from celery_antflow.store.families import read_families
from celery_antflow.store.overview import Overview
from celery_antflow.store.phrase import Phrase
from celery_antflow.store.records import need_record
from tests.store.rig import HOUR, call, calls, mutex, rate, semaphore


def tenant(key, size=1, name="tenant"):
    return semaphore(size, name, key=str(key))


def totals(rig):
    return {it.name: (it.keys, it.size, it.used, it.waiting) for it in read_families(rig.store)}


def ids(limits):
    return [limit["id"] for limit in limits]


def park(worker, keys, name="tenant"):
    """Give each key one holder and one waiter."""
    for start in keys[::100]:
        some = range(start, min(start + 100, keys.stop))
        worker.enter(*(call(f"{name}{n}{x}", tenant(n, name=name)) for n in some for x in "ab"))


@pytest.fixture
def commands_of(shared_redis):
    def count(action):
        before = shared_redis.client.info("stats")["total_commands_processed"]
        action()
        return shared_redis.client.info("stats")["total_commands_processed"] - before

    return count


def test_totals_follow_calls_and_operators(rig):
    worker = rig.worker()
    worker.enter(*calls(3, tenant("acme", 2), prefix="a"), *calls(2, tenant("globex"), prefix="g"))
    assert totals(rig) == {"semaphore:tenant": (2, 3, 3, 2)}
    worker.finish("g0")
    worker.finish("g1")
    assert totals(rig) == {"semaphore:tenant": (1, 2, 2, 1)}
    rig.override("semaphore:tenant", size=5)
    rig.settle()
    assert totals(rig) == {"semaphore:tenant": (1, 5, 3, 0)}
    rig.override("semaphore:tenant", reset=True)
    rig.assert_ends_clean()
    assert totals(rig) == {}


def test_a_limit_with_no_key_is_added_to_its_keyed_namesakes(rig):
    rig.worker().enter(*calls(2, semaphore(1, "tenant")), call("keyed", tenant("acme", 4)))
    assert totals(rig) == {"semaphore:tenant": (2, 5, 2, 1)}
    members = Overview(rig.store).limits_of
    assert ids(members("semaphore:tenant")) == ["semaphore:tenant", "semaphore:tenant[acme]"]
    assert ids(members("semaphore:tenant", 1)) == ["semaphore:tenant[acme]"]


def test_each_limit_shows_the_wait_in_its_own_line(rig):
    first, second, third = mutex("a"), Need("mutex", "b-1", family_name="b-{n}"), mutex("c")
    worker = rig.worker()
    worker.enter(call("has-a", first), call("has-b", second), call("both", first, second))
    rig.now += 30_000
    worker.enter(*calls(2, third))
    rig.now += 30_000
    worker.finish("has-a")
    rig.now += 1000
    limits = map(LimitStatus.from_record, Overview(rig.store).limits())
    assert [(it.id, it.longest_wait) for it in limits] == [
        ("mutex:c", 31),
        ("mutex:b-1", 1),
        ("mutex:a", None),
    ]
    assert [(it.name, it.longest_wait) for it in read_families(rig.store)] == [
        ("mutex:c", 31),
        ("mutex:b-{n}", 1),
        ("mutex:a", None),
    ]


def test_idle_buckets_are_counted_while_they_drain(rig):
    for key in range(60):
        rig.store.run(
            "take_rates", {"needs": [need_record(rate(10, key=str(key), cost=4, burst=10))]}
        )
    assert totals(rig) == {"rate:r": (60, 600, 240, 0)}
    rig.now += HOUR // 5
    assert totals(rig) == {"rate:r": (60, 600, 120, 0)}
    rig.now += HOUR
    assert totals(rig) == {}
    assert rig.lasting_keys() == []


def test_pages_neither_skip_nor_repeat_an_idle_bucket(rig):
    def spend(key, cost):
        rig.store.run(
            "take_rates", {"needs": [need_record(rate(10, key=key, cost=cost, burst=10))]}
        )

    for key in "abcdef":
        spend(key, 9)
    spend("drained", 1)
    rig.override("rate:r[c]", size=10)
    rig.worker().enter(call("waiter", rate(10, key="e", cost=9, burst=10)))
    rig.now += HOUR // 5
    overview = Overview(rig.store)
    for listing, order in [
        (overview.limits, "ecabdf"),
        (lambda offset: overview.limits_of("rate:r", offset), "eabcdf"),
    ]:
        for offset in range(7):
            assert ids(listing(offset)) == [f"rate:r[{key}]" for key in order[offset:]]


def test_search_ignores_case_and_takes_patterns_as_text(rig):
    names = ["Deploy-prod", "deploy", "a*b", "a[b]", "acb"]
    rig.worker().enter(*(call(name, mutex(name)) for name in names))

    def search(text):
        return Overview(rig.store).search(Phrase(text))

    assert ids(search("mutex:deploy")) == ["mutex:deploy", "mutex:Deploy-prod"]
    assert ids(search("a*")) == ["mutex:a*b"]
    assert ids(search("[b]")) == ["mutex:a[b]"]


def test_a_family_with_no_label_of_its_own_can_still_be_resumed(rig):
    rig.store.client.hset(rig.store.key("stats"), "labels|semaphore", 500)
    rig.override("semaphore:tenant", paused=True)
    rig.worker().enter(call("c", tenant("acme")))
    assert totals(rig)["semaphore:*"] == (1, 1, 0, 1)
    rig.override("semaphore:tenant", paused=False)
    rig.settle()
    assert rig.started == ["c"]
    rig.assert_ends_clean()


def test_reading_and_steering_cost_the_same_beside_few_keys_and_many(redis_rig, commands_of):
    rig, worker = redis_rig, redis_rig.worker(slots=0)
    park(worker, range(5), "other")

    def work():
        assert totals(rig)["semaphore:other"] == (5, 5, 5, 5)
        for name in ("semaphore:other", "semaphore:tenant[1]", "mutex:unused"):
            for is_paused in (True, False):
                rig.override(name, paused=is_paused)
                rig.settle()

    park(worker, range(10))
    work()
    few = commands_of(work)
    park(worker, range(10, 2000))
    work()
    assert commands_of(work) <= few * 1.1
    assert totals(rig)["semaphore:tenant"] == (2000, 2000, 2000, 2000)


def test_a_family_of_many_pages_is_resized_to_its_last_key(redis_rig):
    rig = redis_rig
    park(rig.worker(slots=0), range(400))
    rig.override("semaphore:tenant", size=2)
    rig.settle()
    assert totals(rig) == {"semaphore:tenant": (400, 800, 800, 0)}


def test_labels_that_have_expired_are_listed_again(rig):
    rig.worker().enter(*calls(2, mutex()))
    rig.store.client.delete(rig.store.key("stats"))
    assert totals(rig) == {"mutex:m": (1, 1, 1, 1)}
