import contextlib
import uuid

import pytest

from tests.harness import RabbitMQ, Site


@pytest.fixture(scope="package")
def rabbitmq():
    with RabbitMQ() as rabbitmq:
        yield rabbitmq


@pytest.fixture(scope="module", params=["redis", pytest.param("amqp", marks=pytest.mark.slow)])
def broker_settings(request):
    if request.param == "redis":
        return {}
    return {
        "broker_url": request.getfixturevalue("rabbitmq").url,
        "broker_transport_options": {"confirm_publish": True},
        "task_queue_max_priority": 10,
    }


@pytest.fixture(scope="module")
def new_site(broker_settings):
    """Each site has a default queue of its own, since RabbitMQ outlives it."""
    return lambda **settings: Site(
        "busy", **{**broker_settings, "task_default_queue": uuid.uuid4().hex, **settings}
    )


@pytest.fixture
def open_site(new_site):
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(new_site(**settings))
