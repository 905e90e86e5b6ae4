"""The examples of the pages that have no tests of their own."""

import subprocess
import sys

import pytest
from celery import Celery

from celery_antflow.settings import Settings
from tests.harness.pages import examples
from tests.workers.example.shop import clean_environment

DJANGO_SETTINGS = """
CELERY_TASK_ALWAYS_EAGER = True
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
"""

DJANGO_APP = """
import django
from django.db import connection, models, transaction

import proj.celery
from celery_antflow import current_permit, limited_task, mutex
from celery_antflow.apps import store_for

django.setup()


class Release(models.Model):
    version = models.TextField()

    class Meta:
        app_label = "proj"


class Account(models.Model):
    balance = models.IntegerField(default=0)
    fence = models.BigIntegerField(default=0)

    class Meta:
        app_label = "proj"


with connection.schema_editor() as editor:
    editor.create_model(Release)
    editor.create_model(Account)


@limited_task(mutex="deploy-{env}")
def deploy(env, version):
    print(env, version, "in a transaction:", connection.in_atomic_block)
"""


@pytest.fixture
def run_in_django(tmp_path, redis_server):
    """Runs code in the project that docs/django.md sets up, and returns what it prints."""
    app, settings, *_ = examples("docs/django.md")
    settings = settings.replace("redis://limits.internal:6379/0", redis_server.url)
    assert redis_server.url in settings
    (tmp_path / "proj").mkdir()
    (tmp_path / "proj" / "celery.py").write_text(app)
    (tmp_path / "proj" / "settings.py").write_text(settings + DJANGO_SETTINGS)

    def run(*parts):
        command = [sys.executable, "-c", "\n".join([DJANGO_APP, *parts])]
        return subprocess.check_output(command, cwd=tmp_path, env=clean_environment(), text=True)

    return run


def test_the_django_page_runs(run_in_django):
    *_, on_commit, in_a_view = examples("docs/django.md")
    look = "print(store_for(proj.celery.app).settings.namespace)"
    printed = run_in_django(on_commit, "invoice_id = 1", in_a_view, look)
    assert printed == "prod 1.2.3 in a transaction: False\nshop\n"


def test_the_fencing_example_refuses_a_write_with_an_old_token(run_in_django):
    [settle] = examples("docs/production.md")
    use = """
def compute_balance(account_id):
    return 7

Account.objects.bulk_create([Account(id=1), Account(id=2, fence=2**62)])
settle.delay(1), settle.delay(2)
print(*Account.objects.order_by("id").values_list("balance", flat=True))
"""
    assert run_in_django(settle, use) == "7 0\n"


def test_the_settings_page_names_a_sentinel_store():
    app = Celery(set_as_current=False, fixups=[])
    exec(*examples("docs/settings.md"), {"app": app})
    assert (
        Settings.from_app(app).safe_url == "sentinel://:***@one:26379/0;sentinel://:***@two:26379/0"
    )
