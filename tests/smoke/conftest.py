"""pytest-celery's `celery_setup`, with local processes where it would start containers."""

import pytest
from pytest_celery import (  # noqa: F401 - fixtures
    CeleryBackendCluster,
    CeleryBrokerCluster,
    CeleryTestBackend,
    CeleryTestBroker,
    CeleryTestWorker,
    CeleryWorkerCluster,
    celery_setup,
    celery_setup_cls,
)

from tests.harness import Site


class LocalContainer:
    """What a node of pytest-celery's asks of its container, answered by a local process."""

    def __init__(self, name, process, url=None):
        self.name = name
        self.id = str(process.pid)
        self.celeryconfig = {"url": url, "host_url": url}
        self._process = process

    @property
    def status(self):
        return "running" if self._process.alive else "exited"

    def ready(self):
        return self._process.alive

    def logs(self):
        return self._process.log

    def kill(self, signal):
        assert signal == "SIGKILL"
        self._process.kill()

    def reload(self):
        """`status` is never out of date."""

    def teardown(self):
        """The site ends the process, since the tests of a module share it."""


@pytest.fixture(scope="module")
def site():
    with Site("smoke") as site:
        yield site


@pytest.fixture
def celery_setup_app(site):
    return site.app


@pytest.fixture
def celery_broker_cluster(site):
    redis = LocalContainer("broker", site.redis.process, site.redis.url)
    return CeleryBrokerCluster(CeleryTestBroker(redis))


@pytest.fixture
def celery_backend_cluster(site):
    redis = LocalContainer("backend", site.redis.process, site.redis.url)
    return CeleryBackendCluster(CeleryTestBackend(redis))


@pytest.fixture
def celery_worker_cluster(site):
    """Two prefork workers with three processes each. One that a test has killed is replaced."""

    def living():
        return [worker for worker in site.workers if worker.alive]

    site.start_workers(2 - len(living()), concurrency=3)
    return CeleryWorkerCluster(
        *(CeleryTestWorker(LocalContainer(it.name, it), site.app) for it in living())
    )
