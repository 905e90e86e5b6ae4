"""The store answers, but will not or cannot do its work."""

import contextlib
import json

import pytest

from celery_antflow import status
from tests.harness import get_all, latch, stays, wait_until
from tests.harness.lines import hold, line_up

META = "antflow:{default}:meta"


@pytest.fixture
def site(make_site, store):
    return make_site("faults", antflow_store_url=store.url, antflow_send_to="broker")


@contextlib.contextmanager
def full(store, _):
    store.client.config_set("maxmemory", 1)
    yield "is full"
    store.client.config_set("maxmemory", 0)


@contextlib.contextmanager
def read_only(store, make_redis):
    # A primary that is away cannot replace the replica's data.
    primary = make_redis()
    primary.freeze()
    store.client.replicaof("127.0.0.1", primary.port)
    yield "is a read-only replica"
    store.client.replicaof("NO", "ONE")


@contextlib.contextmanager
def without_scripts(store, _):
    store.client.execute_command("ACL", "SETUSER", "default", "-@scripting")
    yield "run Lua scripts"
    store.client.execute_command("ACL", "SETUSER", "default", "+@all")


@contextlib.contextmanager
def of_a_later_format(store, _):
    before = store.client.set(META, json.dumps({"format": 99}), get=True)
    yield "in format 99, and this release reads format 2"
    store.client.set(META, before or json.dumps({"format": 2}))


@pytest.mark.parametrize("refusal", [read_only, without_scripts, of_a_later_format])
def test_a_refused_call_stays_with_the_broker_until_the_store_is_mended(
    site, store, make_redis, refusal
):
    worker = site.start_worker()
    assert site.tasks.early.delay(0).get(timeout=30) == 0
    with refusal(store, make_redis) as words:
        results = [site.tasks.early.delay(n) for n in (1, 2)]
        worker.wait_for_log(words)
        assert site.tasks.plain.delay(3).get(timeout=30) == 3
        wait_until(lambda: site.redis.client.hlen("unacked") == 2)
        stays(lambda: site.redis.client.hlen("unacked") == 2 and len(site.spans("work")) == 1, 0.5)
    assert get_all(results) == [1, 2]
    assert site.spans("work").order("n") == [0, 1, 2]
    assert "Traceback" not in worker.log
    site.assert_no_leaks()


def test_a_full_store_keeps_leases_and_drains_its_lines(make_site, store):
    site = make_site("faults", antflow_store_url=store.url, antflow_lease=3)
    site.start_worker()
    results = [hold(site), *line_up(site.tasks.early, [1, 2, 3])]
    with full(store, None):
        stays(lambda: site.spans("work").running(), 4)
        latch().open()
        assert get_all(results) == [0, 1, 2, 3]
    assert site.spans("work").order("lost") == [False] * 4


def test_a_wiped_store_is_reported_and_tokens_still_grow(make_site, store):
    site = make_site("faults", antflow_store_url=store.url, antflow_lease=3)
    worker = site.start_worker(pool="threads")
    holder = hold(site)
    store.client.flushall()
    worker.wait_for_log("lost its data")
    wait_until(lambda: status(holder.id))
    line_up(site.tasks.early, [1])
    latch().open()
    before, after = site.wait_for_spans(2, "work", finished=True)
    assert before.lost and not after.lost
    assert after.token > before.token and after.start > before.end
    site.assert_no_leaks()


def test_a_policy_that_can_drop_keys_gets_a_warning_at_start_up(make_site, make_redis):
    store = make_redis(maxmemory="100mb", maxmemory_policy="allkeys-lru")
    worker = make_site("faults", antflow_store_url=store.url).start_worker(pool="solo")
    worker.wait_for_log("maxmemory-policy is allkeys-lru")
    assert "WARNING" in next(line for line in worker.log.splitlines() if "allkeys-lru" in line)
