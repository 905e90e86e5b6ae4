"""Concurrency control for Celery."""
