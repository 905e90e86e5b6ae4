"""A plain task and a limited one, which the released package can run too."""

from celery_antflow import limited_task
from tests.harness import make_app, span

app = make_app()


@app.task
def plain(n):
    return n


@limited_task(app=app, concurrency=100)
def wide(n):
    with span("work", n=n):
        return n
