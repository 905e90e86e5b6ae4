import sys

import pytest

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
