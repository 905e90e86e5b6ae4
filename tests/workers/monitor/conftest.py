import uuid

import pytest
from celery import Celery

from celery_antflow import apps
from celery_antflow.testing import antflow  # noqa: F401 - a fixture
from tests.harness import RedisServer
from tests.workers.monitor.commands import run_in_process
from tests.workers.monitor.parking import Gate


@pytest.fixture(scope="package")
def shared_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def app(shared_redis):
    """An app with no project code and no worker, in a namespace of its own."""
    with Celery(broker=shared_redis.url, fixups=[], set_as_current=False) as app:
        app.conf.antflow_namespace = uuid.uuid4().hex
        # Importing pytest-celery shares its tasks with every app in the process.
        for name in [name for name in app.tasks if name.startswith("pytest_celery.")]:
            app.tasks.unregister(name)
        yield app
        apps.forget(app)


@pytest.fixture
def gate(app):
    return Gate(app)


@pytest.fixture
def run(app):
    """`run("limits", "--json")` runs a subcommand in this process."""
    return lambda *arguments: run_in_process(app, *arguments)
