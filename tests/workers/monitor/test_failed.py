"""Failed calls, as a worker would report them: listed, explained and sent again."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest
from celery import Celery, chain

from celery_antflow import (
    AntflowError,
    ConfigurationError,
    apps,
    control,
    install,
    limited_task,
    status,
)
from celery_antflow.monitor.collector import StoreCollector
from celery_antflow.send import envelope
from celery_antflow.send.brokers import broker_mark
from celery_antflow.store.records import route
from tests.harness import free_port, wait_until

ERROR = '{"type": "HTTPError", "message": "503 from upstream"}'


@pytest.fixture
def deliver(app, gate):
    app.conf.result_backend = app.conf.broker_url
    install(app)
    gate.exchange(subscription={"routes": [route("*", "celery", broker_mark(app))]})

    @limited_task(app=app, name="shop.deliver", shared=False, mutex="to-{to}", send_to="store")
    def deliver(to, event=None):
        pass

    return deliver


@pytest.fixture
def fail(app, gate):
    def fail(result, keep_for=3600):
        assert gate.claim(1) == [result.id]
        app.backend.mark_as_failure(result.id, ValueError())
        gate.leave(result.id, error=ERROR, keep_for=keep_for * 1000)
        return result.id

    return fail


def failed(app, **filters):
    return [call.task_id for call in control.list(state="failed", app=app, **filters)]


def test_failed_calls_are_listed_found_explained_and_counted(app, deliver, fail, run):
    acme, globex = (fail(deliver.delay(to)) for to in ("acme", "globex"))
    assert (sorted(failed(app)), control.list(app=app)) == (sorted([acme, globex]), [])
    assert failed(app, offset=1) == failed(app)[1:]
    assert status(acme, app=app) is None

    [call] = control.list(search="acme", app=app)
    assert (call.state, call.args) == ("failed", "('acme',)")
    assert call.error == "HTTPError: 503 from upstream"
    assert call.kept_until - call.since == timedelta(hours=1)
    assert len(failed(app, search="UPSTREAM")) == 2
    assert failed(app, search=acme) == [acme]

    explained = run("why", acme).stdout
    assert "Failed with HTTPError: 503" in explained and f"retry-failed {acme}" in explained
    metrics = {it.name: it for it in StoreCollector(app).collect()}
    assert metrics["antflow_failed_calls"].samples[0].value == 2


def test_a_failed_call_is_gone_when_its_time_is_up_with_no_worker(app, deliver, fail):
    task_id = fail(deliver.delay("acme"), keep_for=0.01)
    wait_until(lambda: not failed(app))
    assert control.retry_failed(task_id, app=app) == 0


def test_a_call_is_sent_again_as_a_first_attempt_under_its_own_id(app, gate, deliver, fail):
    expires = datetime.now(timezone.utc) + timedelta(hours=1)
    result = deliver.apply_async(["acme"], retries=3, expires=expires, headers={"trace": "t1"})
    fail(result)
    assert control.cancel(result.id, app=app) == "ended"
    assert control.retry_failed(result.id, app=app) == 1
    assert (failed(app), app.backend.get_state(result.id)) == ([], "PENDING")
    assert status(result.id, app=app).state == "pending"

    assert gate.claim() == [result.id]
    message = envelope.unpack(gate.running[result.id]["message"], {"application/json"})
    assert [message.headers[it] for it in ("retries", "expires", "trace")] == [0, None, "t1"]
    assert message.payload[0] == ["acme"]
    assert control.retry_failed(result.id, app=app) == 0


def test_the_rest_of_its_chain_loses_its_stale_failure(app, deliver, fail):
    last = chain(deliver.s("acme"), deliver.s(), app=app).delay()
    app.backend.mark_as_failure(last.id, ValueError())
    control.retry_failed(fail(last.parent), app=app)
    assert app.backend.get_state(last.id) == "PENDING"


def test_a_tasks_calls_go_again_in_the_order_of_their_failure(app, gate, deliver, fail, run):
    ids = [fail(deliver.apply_async(["acme", n], task_id=f"id-{9 - n}")) for n in range(5)]
    gate.enter("x", name="shop.other", route=route("*", "celery", broker_mark(app)), slots=1)
    gate.leave("x", error=ERROR, keep_for=3_600_000)
    assert run("retry-failed", "--task=deliver").stdout == "Sent 5 failed calls of deliver again.\n"
    assert [call.task_id for call in control.list("mutex:to-acme", app=app)] == ids
    assert failed(app) == ["x"]
    assert run("retry-failed", "--task=deliver").exit_code == 1


def test_operators_who_retry_at_once_send_each_call_once(app, deliver, fail):
    ids = [fail(deliver.delay(f"tenant-{n}")) for n in range(30)]
    together = threading.Barrier(4)

    def retry(_):
        together.wait()
        return control.retry_failed(task="shop.deliver", app=app)

    with ThreadPoolExecutor(4) as operators:
        assert sum(operators.map(retry, range(4))) == 30
    assert sorted(call.task_id for call in control.list(app=app)) == sorted(ids)


def test_a_call_stays_failed_while_the_backend_is_away(app, deliver, fail):
    task_id = fail(deliver.delay("acme"))
    absent = f"redis://127.0.0.1:{free_port()}"
    with Celery(broker=app.conf.broker_url, backend=absent, set_as_current=False) as other:
        other.conf.antflow_namespace = app.conf.antflow_namespace
        other.conf.result_backend_transport_options = {"retry_policy": {"max_retries": 0}}
        with pytest.raises(AntflowError, match="result backend could not forget"):
            control.retry_failed(task_id, app=other)
        apps.forget(other)
    assert control.retry_failed(task_id, app=app) == 1


def test_a_damaged_message_keeps_no_other_call_from_being_sent(app, deliver, fail):
    damaged, _ = (fail(deliver.delay("acme")) for _ in range(2))
    store = apps.store_for(app)
    store.client.hset(store.key("failed-messages"), damaged, "rubbish")
    assert control.retry_failed(task="deliver", app=app) == 1
    assert failed(app) == [damaged]


def test_without_the_projects_code_a_worker_plans_the_call(app, gate, deliver, fail):
    task_id = fail(deliver.delay("acme"))
    with Celery(broker=app.conf.broker_url, fixups=[], set_as_current=False) as bare:
        bare.conf.antflow_namespace = app.conf.antflow_namespace
        assert control.retry_failed(task_id, app=bare) == 1
        apps.forget(bare)
    assert gate.claim() == [task_id] and "unplanned" in gate.running[task_id]


@pytest.mark.parametrize("arguments", [{}, {"task_id": "a", "task": "b"}, {"task_id": 5}])
def test_a_retry_needs_exactly_one_subject(app, arguments):
    with pytest.raises(ConfigurationError):
        control.retry_failed(**arguments, app=app)
