"""Workers keep their limits on each kind of store that people run."""

import pytest

from celery_antflow import control, status
from celery_antflow.apps import store_for
from celery_antflow.store.health import examine
from tests.harness import ClusterRedis, SentinelRedis, SocketRedis, TLSRedis, get_all, latch
from tests.harness.lines import hold, line_up
from tests.harness.pages import examples
from tests.harness.redis_server import RedisServer, skip_on_redis_6

pytestmark = pytest.mark.slow


def assert_it_works(site):
    """A mutex with a line, a block, a snooze, a function's limit, a pipeline and a listing."""
    tasks = site.tasks
    site.start_workers(2)
    results = [hold(site), *line_up(tasks.late, [1, 2])]
    assert status(results[1].id).message == "Waiting for mutex m"
    assert control.limits()
    results += [tasks.block.delay(3), tasks.snoozer.delay(4)]
    latch().open()
    assert get_all(results) == [0, 1, 2, 3, 4]
    assert site.spans("work").peak() == 1

    results = [tasks.pair.delay(n, "pair") for n in range(5, 10)]
    site.wait_for_spans(8, "work")
    latch("pair").open()
    get_all(results)
    assert site.spans("work").peak() == 2

    run = tasks.pipeline.submit(range(5))
    assert [result.value for result in run.results(timeout=60)] == [200, 202, 204, 206, 208]
    site.assert_no_leaks()
    for worker in site.workers:
        assert not worker.problems() and "hush" not in worker.log


def test_tls_with_a_client_certificate(closing, make_site):
    store = closing(TLSRedis())
    assert_it_works(
        make_site("faults", antflow_store_url=store.url, antflow_store_options=store.ssl_options)
    )


def test_a_password(make_redis, make_site):
    url = make_redis(requirepass="hush").url.replace("//", "//:hush@")
    assert_it_works(make_site("faults", antflow_store_url=url))


@pytest.mark.parametrize("may_use_functions", [True, False])
@pytest.mark.parametrize("is_cluster", [False, True])
def test_an_acl_user_with_the_documented_rights(closing, make_site, is_cluster, may_use_functions):
    rule, without_functions = examples("docs/production.md", "text")
    rule = rule.strip().removeprefix("user ").replace(">password", ">hush")
    if not may_use_functions:
        skip_on_redis_6("has no functions to forbid")
        rule += f" {without_functions.strip()}"
    store = closing((ClusterRedis if is_cluster else RedisServer)(user=rule))
    url = store.url.replace("//", "//limits:hush@").replace("/0", "/3")
    site = make_site("faults", antflow_store_url=url)
    assert_it_works(site)
    assert examine(store_for(site.app)).version

    servers = store.nodes if is_cluster else [store]
    denied = {entry["object"] for server in servers for entry in server.client.acl_log(100)}
    # Redis 6.2 refuses CLIENT SETINFO, with which redis-py only announces its version.
    assert {name.partition("|")[0] for name in denied} - {"client"} == (
        set() if may_use_functions else {"fcall", "function"}
    )
    holder = store.owner("default") if is_cluster else store
    assert [server for server in servers if server.client.info("keyspace")] == [holder]
    assert list(holder.client.info("keyspace")) == ["db0" if is_cluster else "db3"]


def test_a_unix_socket_that_is_the_broker_too(closing, make_site):
    store = closing(SocketRedis())
    assert_it_works(make_site("faults", broker_url=store.url))
    assert store.client.keys("antflow:*")


def test_sentinel_that_is_the_broker_too(closing, make_site):
    store = closing(SentinelRedis())
    assert_it_works(
        make_site("faults", broker_url=store.url, broker_transport_options=store.options)
    )
    assert store.primary.client.keys("antflow:*")


def assert_a_line_outlives(site, upheaval):
    site.start_workers(2)
    results = [hold(site), *line_up(site.tasks.early, [1, 2])]
    upheaval()
    results += line_up(site.tasks.early, [3])
    latch().open()
    assert get_all(results) == [0, 1, 2, 3]
    spans = site.spans("work")
    assert spans.order("n") == [0, 1, 2, 3] and spans.peak() == 1
    assert not any(spans.order("lost"))
    site.assert_no_leaks()


def test_a_line_outlives_a_sentinel_failover(closing, make_site):
    store = closing(SentinelRedis())
    site = make_site("faults", antflow_store_url=store.url, antflow_store_options=store.options)
    assert_a_line_outlives(site, store.fail_over)


def test_a_line_outlives_a_move_to_another_cluster_node(closing, make_site):
    store = closing(ClusterRedis())
    site = make_site("faults", antflow_store_url=store.url)
    assert_a_line_outlives(site, lambda: store.move("default"))
