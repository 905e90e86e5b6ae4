"""A limited task on an app that lacks `install`."""

from celery_antflow import limited_task
from tests.harness import make_app

app = make_app(install=False)


@limited_task(app=app, name="deploy", concurrency=1)
def deploy():
    pass
