import contextlib
import logging
import os
import signal

import pytest
from celery.contrib.pytest import (  # noqa: F401 - fixtures
    celery_app,
    celery_enable_logging,
    celery_includes,
    celery_parameters,
    celery_worker,
    celery_worker_pool,
    use_celery_app_trap,
)

import celery_antflow
from tests.harness import RedisServer, Site

# These beat an app's settings, and would send the tests to the developer's own servers.
for variable in [name for name in os.environ if name.startswith("CELERY_")]:
    del os.environ[variable]

# Container images often set this, and each worker would then compile all of Celery as it starts.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A shell starts a background job with SIGINT ignored, which commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker("slow")])
        items[:] = [it for it in items if not it.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for site in Site.open_sites:
            report.sections.extend(site.logs())
    return report


@pytest.fixture(autouse=True)
def _reset_shared_sites():
    yield
    for site in Site.open_sites:
        site.reset()


@pytest.fixture(autouse=True)
def _restore_log_level():
    """Celery's in-process worker raises it, and later tests' `caplog` would miss their warnings."""
    level = logging.root.level
    yield
    logging.root.setLevel(level)


@pytest.fixture
def closing():
    """`closing(x)` enters a context manager, such as a server, until the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def make_site(closing):
    """`make_site(name, **settings)` opens a `Site` for this test."""
    return lambda name, **settings: closing(Site(name, **settings))


@pytest.fixture
def make_redis(closing):
    """`make_redis(**config)` starts a `RedisServer` for this test."""
    return lambda **config: closing(RedisServer(**config))


@pytest.fixture
def redis_server(make_redis):
    """An empty server of this test's own."""
    return make_redis()


@pytest.fixture
def celery_config(redis_server):
    """Points Celery's `celery_app` and `celery_worker` fixtures at a private server."""
    return {"broker_url": redis_server.url, "result_backend": "cache+memory://"}


@pytest.fixture
def celery_worker_parameters(celery_app):  # noqa: F811
    """Gives `celery_worker`, a worker in a thread of the test process, the gate."""
    celery_antflow.install(celery_app)
    return {"shutdown_timeout": 30}
