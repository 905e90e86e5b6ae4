"""`import celery_antflow.flower` in Flower's config file adds the Limits page."""

from celery_antflow.monitor.flower import add_page

add_page()
