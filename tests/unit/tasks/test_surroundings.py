"""Limits hold amid what users put around their tasks and blocks."""

import functools
import time
from email.utils import formatdate

import pytest
from celery import Celery, _state

from celery_antflow import (
    ConfigurationError,
    RateLimit,
    Snooze,
    apps,
    install,
    limited_task,
    rate_limit,
    running,
)


@pytest.mark.parametrize("was_asked_before", [False, True])
def test_a_web_servers_threads_use_the_installed_apps_store(
    monkeypatch, elsewhere, was_asked_before
):
    monkeypatch.setattr(_state, "default_app", None)
    monkeypatch.setattr(_state._tls, "current_app", None)
    if was_asked_before:
        _state.get_current_app()
    app = Celery("web", broker="memory://", fixups=[])
    app.conf.antflow_store_url = "memory://web"
    install(app)
    assert elsewhere(running.store).result() is apps.store_for(app)


def test_install_keeps_a_default_app_that_the_user_chose(new_app):
    chosen = new_app()
    install(Celery("other", fixups=[]))
    assert _state.default_app is chosen


def test_a_call_that_reaches_the_pool_past_the_gate_takes_its_limits(app, is_free):
    @limited_task(app=app, mutex="m-{name}")
    def batch(name):
        return is_free("m-a")

    batch.push_request(id="1", called_directly=False)
    assert batch("a") is False
    assert is_free("m-a")


def test_an_async_task_under_a_plain_decorator_runs_within_its_limits(app, is_free):
    def logged(function):
        @functools.wraps(function)
        def wrapper(*args):
            return function(*args)

        return wrapper

    @limited_task(app=app, mutex="m-{name}")
    @logged
    async def send(name):
        return is_free("m-a")

    assert send.delay("a").get() is False


def test_two_periods_under_one_name_are_refused():
    with pytest.raises(ConfigurationError, match="a name of its own"):
        rate_limit(RateLimit("api", 10, per=1), RateLimit("api", 100, per=60))


def test_retry_after_may_be_a_date():
    assert 3000 < Snooze(formatdate(time.time() + 3600, usegmt=True)).seconds <= 3600
    assert Snooze(formatdate(0, usegmt=True)).seconds == 0
