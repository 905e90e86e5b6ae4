"""What the tests do inside the example's Django. `Shop.call` runs these, in a process of theirs."""

import contextlib
import json

import catalog.tasks  # noqa: F401 - a sender can merge only the calls of tasks that it knows
from batches.tasks import pipeline
from celery.result import AsyncResult
from celery.signals import before_task_publish
from deploys.models import Deployment
from deploys.orders import describe, order_deploy
from deploys.tasks import deploy
from django.apps import apps
from django.conf import settings
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import transaction
from django.test import Client
from shop import celery_app

from celery_antflow import control, mutex, status
from celery_antflow.settings import Settings
from tests.harness.waiting import wait_until

_held = contextlib.ExitStack()
_published = []


@before_task_publish.connect
def _note_published(headers, **_):
    _published.append(headers["id"])


def hold(name):
    _held.enter_context(mutex(name, timeout=30))


def release():
    _held.close()


def antflow_settings():
    return Settings.from_app(celery_app)


def rows(model, **filters):
    return list(apps.get_model(model).objects.filter(**filters).values())


def page(path):
    return Client(SERVER_NAME="localhost").get(path).text


def send(task, *args, **options):
    return celery_app.signature(task, args).apply_async(**options).id


def waiting_message(task_id):
    call = status(task_id)
    return call and call.message


def state(task_id):
    return AsyncResult(task_id).state


def deploy_on_commit(environment, version, *, roll_back=False):
    """Return what had been published just before the transaction's end, and just after."""
    _published.clear()
    with transaction.atomic():
        deploy.delay_on_commit(environment, version, "token")
        before = list(_published)
        transaction.set_rollback(roll_back)
    return before, _published


def add_periodic_task(name, task, args, headers):
    """Add a row, as the admin would, that is due once, now."""
    from django.utils import timezone
    from django_celery_beat.models import ClockedSchedule, PeriodicTask

    PeriodicTask.objects.create(
        name=name,
        task=task,
        args=json.dumps(args),
        headers=json.dumps(headers),
        clocked=ClockedSchedule.objects.create(clocked_time=timezone.now()),
        one_off=True,
    )


def start_run(count, content=None):
    """Post files to the site, and return the path of their run's page."""
    sample = (settings.BASE_DIR / "batches/samples/reviews.jsonl").read_bytes()
    files = [SimpleUploadedFile(f"{n}.jsonl", content or sample) for n in range(count)]
    return Client(SERVER_NAME="localhost").post("/batches/", {"files": files}).url


def outcomes(path):
    """Wait for the run on this page, and return each file's error, or None."""
    results = pipeline.attach(path.split("/")[-2]).results(timeout=90)
    return [None if result.is_success else str(result.error) for result in results]


def retry_failed(path):
    return control.retry_failed(path.split("/")[-2])


def all_messages():
    return [call.message for call in control.list(app=celery_app)]


def order(environment, version):
    return str(order_deploy(environment, version).id)


def has_started(task_id):
    return Deployment.objects.get(id=task_id).started_at is not None


def process_of(task_id):
    def active():
        return next(iter((celery_app.control.inspect(limit=1).active() or {}).values()), [])

    return wait_until(lambda: [task for task in active() if task["id"] == task_id])[0]["worker_pid"]


def revoke(task_id, **options):
    celery_app.control.revoke(task_id, **options)


def cancel(target):
    control.cancel(target)


def cancel_everything():
    """Leave the worker idle and every deploy ended, for the next test."""

    def all_have_ended():
        unended = Deployment.objects.filter(finished_at=None).order_by("-requested_at")
        for deployment in unended:
            if describe(deployment).startswith(("Waiting", "Running")):
                control.cancel(str(deployment.id), terminate=True)
        return not unended

    release()
    wait_until(all_have_ended, interval=0.3)
