import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery

import celery_antflow
from celery_antflow import (
    ConfigurationError,
    RateLimit,
    Semaphore,
    Snooze,
    WaitTimeout,
    concurrency_limit,
    control,
    limited_task,
    mutex,
    rate_limit,
)
from tests.harness import free_port, wait_until


@pytest.fixture
def app(antflow):
    """As in production, but nothing listens where its store should be."""
    url = f"redis://127.0.0.1:{free_port()}"
    with Celery(broker=url, fixups=[], set_as_current=False) as app:
        yield app


def test_a_held_mutex_is_someone_elses(app, antflow):
    @limited_task(app=app, mutex="deploy-{env}", wait_timeout=0, shared=False)
    def deploy(env):
        return env

    with antflow.hold("deploy-prod"):
        assert deploy("staging") == "staging"
        with pytest.raises(WaitTimeout):
            deploy("prod")
    assert deploy("prod") == "prod"


def test_a_waiter_goes_on_when_the_hold_is_released(app, antflow):
    @limited_task(app=app, mutex="m", shared=False)
    def work():
        return "done"

    held = antflow.hold("m")
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(work)
        wait_until(lambda: control.limits(app=app)[0].waiting)
        held.release()
        assert waiter.result(30) == "done"
    held.release()


def test_a_hold_outlasts_any_advance_and_a_time_out_does_not(app, antflow):
    def wait_an_hour():
        with mutex("m", timeout=3600):
            pass

    antflow.hold("m")
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(wait_an_hour)
        wait_until(lambda: control.limits(app=app)[0].waiting)
        antflow.advance(3601)
        assert isinstance(waiter.exception(30), WaitTimeout)
    with pytest.raises(WaitTimeout):
        antflow.hold("m")


def test_hold_takes_a_semaphore_by_key_and_cost(antflow):
    tenant = Semaphore("tenant", 3, key="{tenant_id}")
    antflow.hold(tenant.key("acme").cost(3))
    with concurrency_limit(tenant.key("other"), timeout=0):
        pass
    with pytest.raises(WaitTimeout), concurrency_limit(tenant.key("acme"), timeout=0):
        pass
    with pytest.raises(ConfigurationError, match="keyed"):
        antflow.hold(tenant)


def test_advance_refills_a_rate(antflow):
    requests = RateLimit("requests", 10, per=36_000)
    antflow.hold(requests.cost(10))
    with pytest.raises(WaitTimeout), rate_limit(requests, timeout=0):
        pass
    antflow.advance(36_001)
    with rate_limit(requests, timeout=0):
        pass
    with pytest.raises(ConfigurationError):
        antflow.advance(-1)


def test_a_snooze_moves_the_clock_and_takes_no_time(app):
    @limited_task(app=app, bind=True, mutex="m", shared=False)
    def poll(self):
        if self.request.snoozes < 3:
            raise Snooze(3600)
        return self.request.snoozes

    assert poll.apply().get() == 3


@pytest.mark.parametrize("attempt", [1, 2])
def test_each_test_starts_with_nothing_held_or_spent(antflow, attempt):
    assert control.limits() == []
    antflow.hold("never-released")
    control.pause("mutex:never-resumed")
    with rate_limit(RateLimit("own", 1, per=3600, scope="process"), timeout=0):
        assert len(control.limits()) == 2


def test_loading_the_plug_in_imports_neither_celery_nor_redis():
    code = "import sys, celery_antflow.testing; print({'celery', 'redis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_public_name_loads():
    assert all(getattr(celery_antflow, name) for name in celery_antflow.__all__)
