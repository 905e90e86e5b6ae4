"""A queue whose promise the store would break cannot have limited calls. Nothing here connects."""

import pytest
from kombu import Exchange, Queue
from kombu.transport import virtual

from celery_antflow import ConfigurationError, limited_task
from celery_antflow.send.destinations import sole_queue
from celery_antflow.worker.intake.start_up import check_servers
from tests.harness.fixtures import new_app  # noqa: F401


class SQS(virtual.Transport):
    """kombu's own needs boto3."""

    driver_type = "sqs"


def nothing():
    pass


SOLE_CONSUMER = Queue("orders", queue_arguments={"x-single-active-consumer": True})
BROKERS = [
    ({"broker_transport": f"{__name__}:SQS"}, Queue("orders.fifo"), "FIFO.*ordered=True"),
    ({"broker_transport": "amqp"}, SOLE_CONSUMER, "single active consumer.*concurrency=1"),
]


@pytest.mark.parametrize(("broker", "queue", "words"), BROKERS)
def test_a_worker_and_a_sender_refuse_it(new_app, broker, queue, words):  # noqa: F811
    queues = [queue, Queue("celery")]
    routes = {"plain": queue.name, "ship": queue.name, "elsewhere": "other"}
    app = new_app(
        broker_url="amqp://broker.invalid", task_queues=queues, task_routes=routes, **broker
    )
    app.task(name="plain", shared=False)(nothing)
    limited_task(app=app, name="elsewhere", mutex="m", shared=False)(nothing)
    check_servers(app)
    assert "other" not in app.amqp.queues

    limited_task(app=app, name="ship", mutex="m", shared=False)(nothing)
    with pytest.raises(ConfigurationError, match=f"ship has limits.*{words}"):
        check_servers(app)
    with pytest.raises(ConfigurationError, match=words):
        sole_queue(app, "", queue.name, ())


@pytest.mark.parametrize(("scheme", "expected"), [("amqp", None), ("redis", "exact")])
def test_a_topic_follows_the_rules_of_the_apps_broker(new_app, scheme, expected):  # noqa: F811
    """RabbitMQ's `#` also stands for no word, so both queues get the message."""
    topic = Exchange("shop", "topic")
    queues = [Queue("all", topic, "orders.#"), Queue("exact", topic, "orders")]
    app = new_app(broker_url=f"{scheme}://broker.invalid", task_queues=queues)
    assert sole_queue(app, "shop", "orders", ()) == expected
    assert sole_queue(app, "shop", "orders.eu", ()) == "all"
