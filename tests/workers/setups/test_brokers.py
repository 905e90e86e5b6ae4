"""Workers on a broker that is shared, replaced or full, and on a store that they must not trust."""

import pytest

from celery_antflow import status
from tests.harness import Proxy, get_all, latch, stays, wait_until


def test_a_call_runs_only_on_its_own_host_or_one_that_replaces_it(make_site, make_redis, closing):
    site = make_site("faults", antflow_send_to="store")
    results = [site.tasks.wide.delay(n) for n in range(5)]
    assert all(status(result.id) for result in results)
    elsewhere = {"broker_url": make_redis().url, "antflow_store_url": site.redis.url}
    site.start_worker(pool="threads", settings=elsewhere).wait_for_log("antflow_old_broker_url")
    stays(lambda: not site.spans("work"), 1)

    alias = {"broker_url": closing(Proxy(site.redis)).url}
    own = site.start_worker(pool="threads", settings=alias)
    assert get_all(results) == list(range(5))
    own.stop()

    left_behind = site.tasks.wide.delay(5)
    moved = {**elsewhere, "antflow_old_broker_url": site.redis.url}
    successor = site.start_worker(pool="threads", settings=moved)
    assert left_behind.get(timeout=30) == 5
    assert site.spans("work").order("worker") == [own.name] * 5 + [successor.name]


def test_a_worker_does_not_inherit_a_backend_that_forgets(make_site, make_redis, tmp_path):
    backend = make_redis()
    folders = {name: str(tmp_path) for name in ("data_folder_in", "data_folder_out")}
    site = make_site(
        "faults",
        broker_url="filesystem://",
        broker_transport_options={**folders, "control_folder": str(tmp_path / "control")},
        result_backend=backend.url,
    )
    refuser = site.start_worker(pool="threads", wait=False)
    assert refuser.wait(60) == 1
    assert "appendonly yes" in refuser.log and "antflow_store_url" in refuser.log

    # One that could not see the backend at its start takes no limited call until that is safe.
    backend.stop()
    worker = site.start_worker(pool="threads")
    backend.start()
    result = site.tasks.wide.delay(1)
    worker.wait_for_log("appendonly yes")
    assert not site.spans("work")
    backend.client.config_set("appendonly", "yes")
    assert result.get(timeout=30) == 1
    assert worker.log.count("and not with filesystem") == 1


@pytest.mark.parametrize("pool", ["prefork", pytest.param("gevent", marks=pytest.mark.slow)])
def test_a_backlog_that_has_filled_the_broker_drains(make_site, make_redis, pool):
    site = make_site("faults", result_backend=make_redis().url)
    worker, client = site.start_worker(pool=pool), site.redis.client
    assert site.tasks.wide.delay(-1).get(timeout=30) == -1
    for n in range(2):
        site.tasks.plain.delay(n, "slots")
    site.wait_for_spans(2, "plain")
    results = [(site.tasks.wide if n % 5 else site.tasks.plain).delay(n) for n in range(100)]
    # It stays full to the end, as under a sender that takes whatever room is freed.
    client.config_set("maxmemory", 1)
    latch("slots").open()
    assert get_all(results) == list(range(100))
    wait_until(lambda: not client.hlen("unacked"))
    assert len(site.spans("work")) == 81 and worker.alive
