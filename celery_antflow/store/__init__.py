"""The only code that knows Redis. It knows nothing of Celery."""
