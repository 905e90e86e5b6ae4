"""Two queues on one topic exchange, and a mutex that spans them."""

from kombu import Exchange, Queue

from celery_antflow import limited_task
from tests.harness import latch, make_app, span

orders = Exchange("orders", type="topic")
app = make_app(
    task_queues=[
        Queue("eu", orders, routing_key="*.eu.#"),
        Queue("us", orders, routing_key="*.us.#"),
    ],
    task_routes={"*": {"queue": "eu"}},
)


@limited_task(app=app, mutex="warehouse", bind=True)
def ship(self, n):
    with span("ship", n=n):
        latch().wait()
    return self.request.delivery_info["routing_key"]
