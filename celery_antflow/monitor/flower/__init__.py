"""Pages in Flower that show limits, calls and runs, and let an operator change them."""

from __future__ import annotations

from typing import Any

import flower.app
import flower.urls
from tornado.web import url

from celery_antflow.errors import ConfigurationError
from celery_antflow.monitor.flower import pages
from celery_antflow.monitor.flower.controls import CONTROLS, ControlHandler
from celery_antflow.monitor.flower.history import History
from celery_antflow.monitor.flower.loader import Loader
from celery_antflow.monitor.flower.task_page import TaskPage

_OLDEST_FLOWER = (2, 2)


def add_pages() -> None:
    if flower.VERSION < _OLDEST_FLOWER:
        raise ConfigurationError(
            f"The pages for limits need Flower 2.2 or later. Flower {flower.__version__} checks no "
            "XSRF tokens, so another site could use the controls. Upgrade Flower."
        )
    handlers = flower.urls.handlers
    # Ours go first, since Flower's last handler matches every path. `TaskPage` extends Flower's
    # own handler for that path, and Flower's links still find the path by its name.
    handlers[:0] = [
        url(r"/limits", pages.LimitsPage, name="limits"),
        url(r"/limits/(.+)", pages.LimitPage),
        url(r"/calls", pages.CallsPage, name="calls"),
        url(r"/runs", pages.RunsPage, name="runs"),
        url(r"/runs/(.+)", pages.RunPage),
        url(rf"/controls/({'|'.join(CONTROLS)})/(.+)", ControlHandler),
        url(r"/task/(.+)", TaskPage),
    ]
    flower.urls.settings["template_loader"] = Loader(flower.urls.settings["template_path"])
    _keep_history()


def _keep_history() -> None:
    """Sample from Flower's start, before anyone opens a page. Flower has no hook for that."""
    start = flower.app.Flower.start

    def start_with_history(self: Any) -> None:
        history = self.settings["antflow_history"] = History(self.capp)
        history.start()
        start(self)

    flower.app.Flower.start = start_with_history
