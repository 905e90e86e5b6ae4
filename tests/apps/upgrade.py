"""An app written against the releases. Workers and clients run it on those and on today's code."""

import os
import time
from pathlib import Path

import celery_antflow
from celery_antflow import (
    Pipeline,
    RateLimit,
    Semaphore,
    Snooze,
    Stage,
    concurrency_limit,
    current_permit,
    limited_task,
    mutex,
)
from tests.harness import latch, make_app, span
from tests.harness.apps import SITE_VARIABLE

app = make_app(accept_content=["json", "pickle"])

#: Found from where the package was loaded, so that it does not rest on the harness's word.
CODE = "old" if Path(celery_antflow.__file__).is_relative_to(os.environ[SITE_VARIABLE]) else "new"

db = Semaphore("db", 2)
tenant = Semaphore("tenant", 1, key="{tenant_id}")


def work(name, label, seconds=0.01, until=None):
    permit = current_permit()
    with span(name, label=label, code=CODE, token=permit and permit.token):
        if until:
            latch(until).wait()
        time.sleep(seconds)
    return label


@limited_task(app=app, mutex="deploy-{env}", acks_late=True)
def deploy(label, env="prod", until=None):
    return work(f"deploy-{env}", label, until=until)


@limited_task(app=app, mutex="deploy-prod")
def migrate(label):
    return work("deploy-prod", label)


@app.task
def migrate_in_a_block(label):
    with mutex("deploy-prod") as permit, span("deploy-prod", label=label, code=CODE) as fields:
        fields["token"] = permit.token
        time.sleep(0.01)
    return label


@limited_task(app=app, mutex="deploy-prod", on_conflict="latest")
def deploy_latest(label):
    return work("deploy-prod", label)


@limited_task(app=app, mutex="deploy-prod", wait_timeout=3600)
def deploy_within_an_hour(label):
    return work("deploy-prod", label)


@limited_task(app=app, concurrency=2, semaphore=[db, tenant], throttle=RateLimit("api", 50, per=1))
def export(label, tenant_id):
    return work("export", label)


@limited_task(app=app, bind=True, mutex="watch")
def watch(self, label, until):
    work("watch", label)
    if not latch(until).is_open:
        raise Snooze(0.3)
    return self.request.snoozes


@app.task
def plain(name, label, until=None):
    return work(name, label, until=until)


@app.task
def gather(labels):
    return labels


def upload(item):
    return work("upload", item)


def poll(item):
    with concurrency_limit():
        work("poll", item)
    if not latch("jobs").is_open:
        raise Snooze(0.3)
    return item


def collect(item):
    if item == "bad" and not latch("mended").is_open:
        raise ValueError("bad item")
    return work("collect", item).upper()


@app.task
def run_completed(run_id):
    work("completed", run_id)


pipeline = Pipeline(
    name="batches",
    stages=[
        Stage("upload", workers=1, tasks=[upload]),
        Stage("watch", workers=3, tasks=[poll, collect], pull=True, call_concurrency=1),
    ],
    on_complete=run_completed.s(),
)


def split(text):
    return list(text)


def read(letter):
    work("read", letter)
    if not latch("jobs").is_open:
        raise Snooze(0.3)
    return letter.upper()


def join(letters):
    return "".join(letters)


# The first release has none of these options.
if hasattr(celery_antflow, "Fair"):

    @limited_task(app=app, unique=True, semaphore=db)
    def sync(label):
        return work("sync", label)

    @limited_task(app=app, debounce=celery_antflow.Debounce(1, key="all"), semaphore=db)
    def render(label):
        return work("render", label)

    @limited_task(app=app, mutex="fair", fair=celery_antflow.Fair("{who}"))
    def for_tenant(who):
        return work("fair", who)

    documents = Pipeline(
        name="documents",
        stages=[
            Stage("split", 1, [split], fan_out=True),
            Stage("read", 2, [read]),
            Stage("join", 1, [join], join=True),
        ],
    )
