"""A limited task that every worker gets a copy of."""

import time

from kombu.common import Broadcast

from celery_antflow import limited_task
from tests.harness import make_app, span

everyone = Broadcast("everyone", routing_key="all")
# On Redis, a sender knows that an exchange is a fanout only if it has declared it.
app = make_app(
    task_queues=[everyone], task_routes={"*": {"queue": "everyone", "declare": [everyone.exchange]}}
)


@limited_task(app=app, mutex="cache", ignore_result=True)
def refresh(n):
    with span("refresh", n=n):
        time.sleep(0.1)
