"""Tasks that run in their hundreds."""

import time

from celery.signals import worker_init

from celery_antflow import Snooze, concurrency_limit, limited_task, mutex
from tests.harness import latch, make_app, mark, span

app = make_app()


@worker_init.connect
def connect_before_the_fork(**_):
    with mutex("start-up"):
        pass


@limited_task(app=app, call_concurrency=3)
def request(n):
    mark("alive")
    with mutex(f"own-{n}") as own, concurrency_limit(), span("request"):
        latch().wait()
        time.sleep(0.002)
    return list(own.slots)


@limited_task(app=app, bind=True, concurrency=2000, ignore_result=True)
def watch(self, n, seconds):
    if not self.request.snoozes or not latch().is_open:
        mark("snoozing", n=n)
        raise Snooze(seconds)
    mark("done", n=n)
