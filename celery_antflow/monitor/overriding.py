"""Settings that must beat an app's own."""

from __future__ import annotations

from celery import Celery


def override_setting(app: Celery, name: str, value: object) -> None:
    # Under a namespace such as Django's CELERY, the prefixed name is looked up first.
    prefix = app.conf.prefix
    app.conf[
        f"{prefix}{name}".upper() if prefix and prefix.isupper() else f"{prefix or ''}{name}"
    ] = value
