import pytest

from celery_antflow.settings import Settings
from celery_antflow.store.redis.connection import STORE_ERRORS, connect, explain


@pytest.fixture
def open_client(closing):
    def open_client(url, *, timeout=10, max_connections=4, **options):
        settings = Settings(url, options)
        return closing(connect(settings, timeout=timeout, max_connections=max_connections))

    return open_client


@pytest.fixture
def failure_of(open_client):
    """`failure_of(url)` runs a script that writes, and returns the error that users would see."""

    def failure_of(url, **options):
        with pytest.raises(STORE_ERRORS) as raised:
            open_client(url, **options).eval(
                "return redis.call('SET', KEYS[1], 1)", 1, "antflow:{default}:key"
            )
        return explain(raised.value, Settings(url))

    return failure_of
