"""What our handlers share: links, paging, and Flower's rules on who may change things."""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import datetime, timezone
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

from celery.events.state import Task
from flower.views import BaseHandler

from celery_antflow.limits.reasons import printable
from celery_antflow.monitor import formatting
from celery_antflow.monitor.flower import loader
from celery_antflow.monitor.flower.history import History
from celery_antflow.monitor.flower.paging import PageRequest
from celery_antflow.monitor.views import CallStatus

#: Carries the outcome of a control to the page that the browser is sent back to.
NOTICE_COOKIE = "antflow_notice"

_LARGEST_NUMBER = 10**9


@dataclass(frozen=True)
class Refusal:
    status: HTTPStatus
    #: Why controls are off, and how to turn them on.
    message: str


class Handler(BaseHandler):
    @property
    def refusal(self) -> Refusal | None:
        """Why this Flower allows no changes. The rules and statuses are those of its own API."""
        options = self.application.options
        if options.read_only:
            return Refusal(
                HTTPStatus.FORBIDDEN,
                "Controls are off because Flower is in read-only mode. To turn them on, start it "
                "without --read-only (read_only in its config file, or FLOWER_READ_ONLY).",
            )
        if not (options.basic_auth or options.auth or self.unauthenticated_api):
            return Refusal(
                HTTPStatus.UNAUTHORIZED,
                "Controls are off because Flower has no authentication. To turn them on, start it "
                "with --basic-auth or --auth. FLOWER_UNAUTHENTICATED_API=true also does, for "
                "anyone who can reach Flower.",
            )
        return None

    @property
    def history(self) -> History:
        history: History = self.settings["antflow_history"]
        return history

    def path_to(self, *parts: str) -> str:
        """Return a path in Flower. Unlike `reverse_url`, this encodes a slash within a name."""
        return str(self.reverse_url("main")) + "/".join(quote(part, safe="") for part in parts)

    def this_page_with(self, **changes: object) -> str:
        """Return the query of the present page, with some of its arguments changed."""
        query = {name: self.get_query_argument(name) for name in self.request.query_arguments}
        return "?" + urlencode({**query, **changes})

    def page_request(self, argument: str = "page", size: int = PageRequest.size) -> PageRequest:
        return PageRequest(self.number_in_query(argument, least=1), size)

    def number_in_query(self, argument: str, *, least: int) -> int:
        number: int = self.get_argument(argument, least, type=int)
        return min(max(number, least), _LARGEST_NUMBER)

    def get_template_namespace(self) -> dict[str, Any]:
        return {
            **super().get_template_namespace(),
            # A page that can tell when a waiter's turn will come replaces this.
            "estimate": lambda call: None,
            "formatting": formatting,
            "part": self.render_part,
            "path_to": self.path_to,
            "printable": printable,
            "read_file": loader.read_file,
            "refusal": self.refusal,
        }

    def arguments_of(self, call: CallStatus) -> str:
        """Return a call's arguments, less what Flower's `format_task` hides."""
        task = Task(call.task_id, name=call.name, args=call.args or "", kwargs=call.kwargs or "")
        task = self.format_task(task)
        return formatting.arguments(replace(call, args=task.args, kwargs=task.kwargs))

    def render_part(self, name: str, /, **values: Any) -> bytes:
        """Render one of our templates inside another, with values of its own."""
        return bytes(self.render_string(f"{loader.FOLDER}{name}.html", **values))

    def frame(self, problem: str | None) -> dict[str, Any]:
        """Return the values that every page which refreshes itself needs."""
        is_refresh = "X-Refresh" in self.request.headers
        return {
            "problem": problem,
            "read_at": datetime.now(timezone.utc),
            "is_refresh": is_refresh,
            # A refresh in another tab must not use up the notice.
            "notice": None if is_refresh else self._take_notice(),
        }

    def _take_notice(self) -> str | None:
        notice = self.get_secure_cookie(NOTICE_COOKIE)
        if notice is None:
            return None
        self.clear_cookie(NOTICE_COOKIE)
        return str(notice.decode())

    def show(self, name: str, /, **values: Any) -> None:
        self.set_header("Cache-Control", "no-store")
        self.render(f"{loader.FOLDER}{name}.html", **values)
