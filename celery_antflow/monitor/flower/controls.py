"""The buttons: each is a POST that calls a function of `celery_antflow.control`."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from celery import Celery
from flower.utils.tasks import get_task_by_id
from kombu.exceptions import OperationalError
from tornado import web

from celery_antflow.errors import AntflowError, ConfigurationError, StoreUnavailable
from celery_antflow.limits.reasons import printable
from celery_antflow.monitor import actions, cancellation, formatting, notices, queries, resending
from celery_antflow.monitor.flower.handler import NOTICE_COOKIE, Handler

logger = logging.getLogger("celery_antflow")

#: Browsers drop a cookie of over 4 KB, and a notice can quote a long name.
_LONGEST_NOTICE = 500


@dataclass(frozen=True)
class Form:
    """What the operator has sent."""

    app: Celery
    #: A limit, a task id or a run id.
    target: str
    size: str
    duration: str
    #: Whether the target is a task of whose end Flower has heard.
    has_ended: bool


@dataclass(frozen=True)
class Control:
    label: str
    #: Makes the change, and returns what to tell the operator.
    apply: Callable[[Form], str]
    #: Returns the question that the operator must answer first.
    question: Callable[[Form], str] | None = None


def _pause(form: Form) -> str:
    actions.pause(form.target, app=form.app)
    return f"{form.target} is paused. Calls that have started go on."


def _resume(form: Form) -> str:
    if not actions.resume(form.target, app=form.app):
        return f"Nothing was paused under the name {form.target}."
    return notices.resumed(form.target, form.app)


def _set_limit(form: Form) -> str:
    try:
        size = float(form.size)
    except ValueError:
        raise ConfigurationError(f"The size must be a number, not {form.size!r}.") from None
    duration = formatting.parse_duration(form.duration) if form.duration else None
    actions.set_limit(form.target, size, duration=duration, app=form.app)
    return notices.resized(form.target, size, duration, form.app)


def _reset_limit(form: Form) -> str:
    if not actions.reset_limit(form.target, app=form.app):
        return f"No size was set under the name {form.target}."
    return notices.reset(form.target, form.app)


def _ask_to_purge(form: Form) -> str:
    calls = formatting.counted(actions.purge(form.target, dry_run=True, app=form.app), "call")
    return (
        f"Drop every call that waits for {form.target}? Its line has {calls} now. They will "
        "never run, and will end as REVOKED. Holders and `with` blocks are not touched."
    )


def _purge(form: Form) -> str:
    calls = formatting.counted(actions.purge(form.target, app=form.app), "waiting call")
    return f"Dropping {calls} of {form.target}."


def _cancel(form: Form, *, terminate: bool = False) -> str:
    # Without a result backend, only Flower's events tell that a call is over.
    if form.has_ended and not queries.status(form.target, app=form.app):
        return notices.cancelled(form.target, "ended")
    outcome = cancellation.cancel(form.target, terminate=terminate, app=form.app)
    return notices.cancelled(form.target, outcome)


def _ask_to_terminate(form: Form) -> str:
    return (
        f"Kill the task {form.target}? It stops wherever it is, and its permits go to the next "
        "call in line. A worker on the threads or solo pool cannot kill a task."
    )


def _ask_to_cancel_run(form: Form) -> str:
    return (
        f"Cancel the run {form.target}? Tasks that are running will finish. Every item that has "
        "not ended is cancelled, and cannot be retried."
    )


def _retry_failed(form: Form) -> str:
    count = resending.retry_failed(run_id=form.target, app=form.app)
    return notices.retried_items(form.target, count)


def _resend(form: Form) -> str:
    return notices.resent(resending.retry_failed(form.target, app=form.app), task_id=form.target)


def _ask_to_resend_all(form: Form) -> str:
    return (
        f"Send every failed call of {form.target} again? That includes those which this page or "
        "its search does not show."
    )


def _resend_all(form: Form) -> str:
    return notices.resent(resending.retry_failed(task=form.target, app=form.app), task=form.target)


CONTROLS = {
    "pause": Control("Pause", _pause),
    "resume": Control("Resume", _resume),
    "set-limit": Control("Set size", _set_limit),
    "reset-limit": Control("Reset size", _reset_limit),
    "purge": Control("Purge line", _purge, _ask_to_purge),
    "cancel": Control("Cancel", _cancel),
    "terminate": Control("Terminate", lambda it: _cancel(it, terminate=True), _ask_to_terminate),
    "cancel-run": Control("Cancel run", _cancel, _ask_to_cancel_run),
    "retry-failed": Control("Retry failed", _retry_failed),
    "resend": Control("Send again", _resend),
    "resend-all": Control("Send all again", _resend_all, _ask_to_resend_all),
}


class ControlHandler(Handler):
    def check_xsrf_cookie(self) -> None:
        super().check_xsrf_cookie()
        # Flower asks for the token only under OAuth, so that scripts can call its API. Only our
        # own forms post here, and they always have it.
        web.RequestHandler.check_xsrf_cookie(self)

    @web.authenticated
    async def post(self, name: str, target: str) -> None:
        control = CONTROLS[name]
        if refusal := self.refusal:
            self._fail(refusal.status, refusal.message)
            return
        size, duration = (self.get_body_argument(field, "") for field in ("size", "duration"))
        task = get_task_by_id(self.application.events, target)
        form = Form(self.capp, target, size, duration, has_ended=bool(task and task.ready))
        try:
            if control.question and not self.get_body_argument("confirmed", ""):
                question = await asyncio.to_thread(control.question, form)
                self.show("confirm", label=control.label, question=question, back=self._back())
            else:
                self._succeed(await asyncio.to_thread(control.apply, form))
        except StoreUnavailable as error:
            self._fail(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        except OperationalError as error:
            self._fail(HTTPStatus.SERVICE_UNAVAILABLE, f"Cannot reach the broker: {error}")
        except AntflowError as error:
            self._fail(HTTPStatus.BAD_REQUEST, str(error))

    def _succeed(self, notice: str) -> None:
        # Under basic authentication, Flower's `current_user` is just True.
        user = self.current_user if isinstance(self.current_user, str) else self.request.remote_ip
        logger.info("Changed in Flower by %s: %s", user, printable(notice))
        self.set_secure_cookie(NOTICE_COOKIE, notice[:_LONGEST_NOTICE], expires_days=None)
        self.redirect(self._back(), status=HTTPStatus.SEE_OTHER)

    def _fail(self, status: HTTPStatus, message: str) -> None:
        self.set_status(status)
        self.show("failure", message=message, back=self._back())

    def _back(self) -> str:
        """Return the page that the form was on. A forged form cannot lead out of our pages."""
        back: str = self.get_body_argument("back", "")
        ours = tuple(map(self.path_to, ("limits", "calls", "runs", "task")))
        return back if back.startswith(ours) and back.isprintable() else self.path_to("limits")
