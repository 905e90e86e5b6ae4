"""A pipeline that submits a paid job and polls it."""

import itertools

from celery_antflow import Pipeline, Snooze, Stage
from tests.harness import latch, make_app, mark, span

app = make_app()


@app.task
def submit(n):
    with span("submit", n=n):
        if n == "slow":
            latch("submitted").wait()
    return f"job-{n}"


@app.task(acks_late=True)
def poll(job):
    with span("poll", job=job):
        latch("answer").wait()
    if not latch("finished").is_open:
        raise Snooze(0.1)
    return job


@app.task
def report(run_id):
    mark("complete", run_id=run_id)


pipeline = Pipeline([Stage("batch", 2, [submit, poll], queue_capacity=1)], on_complete=report)


def launch():
    pipeline.run(itertools.count())
