"""A user's first app. It is copied out of the checkout, and run as a worker and as its client."""

import json
import os
import time

from celery import Celery

import celery_antflow

app = Celery("newcomer", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.worker_proc_alive_timeout = 60
celery_antflow.install(app)


@celery_antflow.limited_task(name="nap", concurrency=2)
def nap():
    start = time.monotonic()
    time.sleep(0.5)
    return start, time.monotonic(), celery_antflow.__file__


if __name__ == "__main__":
    print(json.dumps([result.get(timeout=60) for result in [nap.delay() for _ in range(8)]]))
