"""Small Celery apps, one for each test module that needs workers. See `tests.harness`."""
