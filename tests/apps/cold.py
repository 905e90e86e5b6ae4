"""A cold shutdown that strikes while the worker computes a call's key."""

import os
import signal

from celery_antflow import limited_task
from tests.harness import latch, make_app

app = make_app()


def key():
    if "QUIT_IN_KEY" in os.environ:
        signal.raise_signal(signal.SIGQUIT)
    return "m"


@limited_task(mutex=key, acks_late=True)
def struck():
    return "ran"


@app.task
def busy():
    latch("busy").open()
    latch().wait()
