"""Flower reads this file from the folder that it starts in."""

import celery_antflow.flower  # noqa: F401 - adds the Limits page

address = "127.0.0.1"
