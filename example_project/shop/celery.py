"""Celery's usual set-up for Django, with one more line."""

import os

from celery import Celery

import celery_antflow

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
celery_antflow.install(app)
