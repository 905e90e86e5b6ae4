import sys

import pytest

from celery_antflow import apps
from celery_antflow.store.redis.memory import forget_memory
from tests.harness import Site, latch


@pytest.fixture(scope="package")
def shared_site():
    with Site("stages") as site:
        site.start_worker(pool="prefork", concurrency=3, queues="celery,forked")
        site.start_worker(pool="threads", concurrency=8)
        yield site


@pytest.fixture
def site(shared_site, monkeypatch):
    """Two workers that the tests share. Each test must leave the store clean."""
    # Errors are rebuilt from this module, which another site may have imported afresh.
    monkeypatch.setitem(sys.modules, shared_site.module_name, shared_site.tasks)
    yield shared_site
    latch().open()
    shared_site.assert_no_leaks()


@pytest.fixture
def tasks(site):
    return site.tasks


@pytest.fixture(params=["workers", "eager"])
def either(request, make_site):
    """A site with workers, and then one in eager mode."""
    if request.param == "workers":
        yield request.getfixturevalue("site")
        return
    site = make_site("stages", task_always_eager=True, broker_url="memory://", result_backend=None)
    yield site
    apps.forget(site.app)
    forget_memory("memory://")
