"""Cold shutdowns that strike at the worst moments."""

import os
import signal

from billiard.connection import Connection

from celery_antflow import limited_task, mutex
from tests.harness import latch, make_app, span

# A worker must run the key functions, since they are where its signals land.
app = make_app(antflow_send_to="broker")


def key():
    if name := os.environ.get("STUCK_IN_KEY"):
        latch(name).open()
        latch("key").wait()
    return "m"


def send_and_strike(connection, *args, send=Connection.send_offset):
    """The pool writes a job's length and its body apart, so this strikes between the two."""
    Connection.send_offset = send
    sent = send(connection, *args)
    signal.raise_signal(getattr(signal, os.environ["STRIKE_IN_A_JOB"]))
    return sent


if "STRIKE_IN_A_JOB" in os.environ:
    Connection.send_offset = send_and_strike


@limited_task(mutex=key, acks_late=True)
def struck():
    return "ran"


@limited_task(mutex="m", acks_late=True)
def holder():
    with span("holder"):
        latch().wait()


@limited_task(mutex="m", acks_late=True)
def measure(text):
    return len(text)


@app.task
def process_id():
    return os.getpid()


@app.task
def block():
    with mutex("m"):
        return "ran"


@app.task(acks_late=True)
def busy():
    latch("busy").open()
    latch().wait()
    return "ran"
