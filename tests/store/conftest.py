import uuid

import pytest

from celery_antflow.store.redis.connection import forget_memory
from tests.harness import RedisServer
from tests.store.rig import Rig


@pytest.fixture(scope="package")
def shared_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def make_rig(monkeypatch):
    rigs = []

    def make(url):
        rigs.append(Rig(url, uuid.uuid4().hex[:8], monkeypatch))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.store.client.close()
        forget_memory(rig.store.settings.store_url)


@pytest.fixture
def redis_rig(make_rig, shared_redis):
    shared_redis.client.flushall()
    return make_rig(shared_redis.url)


@pytest.fixture
def memory_rig(make_rig):
    return make_rig("memory://store-tests")


@pytest.fixture(params=["redis", pytest.param("memory", marks=pytest.mark.slow)])
def rig(request):
    return request.getfixturevalue(f"{request.param}_rig")
