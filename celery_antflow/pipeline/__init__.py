"""Pipelines: a Celery chain for each item, whose links go from place to place in the store."""
