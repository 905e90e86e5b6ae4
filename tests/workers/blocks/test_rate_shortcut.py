"""`rate_limit()` without a time-out spends over a connection of its own."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_antflow import RateLimit, WaitTimeout, rate_limit

YEAR = 365 * 86400


@pytest.fixture
def server(new_app, redis_server):
    new_app(antflow_store_url=redis_server.url)
    return redis_server


def spend(limit, times=1):
    for _ in range(times):
        with rate_limit(limit):
            pass


def assert_exactly_left(limit, amount):
    with rate_limit(limit.cost(amount), timeout=0):
        pass
    with pytest.raises(WaitTimeout), rate_limit(limit, timeout=0):
        pass


def test_threads_and_forked_children_spend_each_unit_once(server):
    api = RateLimit("api", 2000, YEAR)
    spend(api, 10)
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=spend, args=(api.cost(n), 100)) for n in (2, 3)]
    for child in children:
        child.start()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(spend, [api] * 4, [100] * 4))
    for child in children:
        child.join(30)
    assert [child.exitcode for child in children] == [0, 0]
    assert_exactly_left(api, 2000 - 10 - 500 - 400)


def test_it_outlives_a_lost_connection_and_forgotten_scripts(server):
    api = RateLimit("api", 10, YEAR)
    spend(api, 2)
    server.client.client_kill_filter(_type="normal", skipme=True)
    spend(api, 2)
    server.forget_scripts()
    spend(api, 2)
    assert_exactly_left(api, 4)


def test_it_opens_no_further_connection_once_it_is_warm(server):
    api = RateLimit("api", 1000, YEAR)
    spend(api, 2)
    before = server.client.info("stats")["total_connections_received"]
    spend(api, 50)
    assert server.client.info("stats")["total_connections_received"] == before
