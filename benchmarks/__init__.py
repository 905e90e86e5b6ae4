"""Measures celery_antflow beside what people use today. Run it with `scripts/benchmark`."""
