"""A plain task, on a queue that RabbitMQ gives to one worker at a time."""

from kombu import Queue

from tests.harness import make_app

app = make_app(
    task_queues=[Queue("sole", queue_arguments={"x-single-active-consumer": True})],
    task_routes={"*": {"queue": "sole"}},
)


@app.task
def ship():
    return "shipped"
