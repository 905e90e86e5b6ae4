import json

from celery import Celery

from celery_antflow import control
from celery_antflow.apps import store_for
from tests.harness import free_port, wait_until
from tests.workers.monitor.commands import run_in_process
from tests.workers.monitor.parking import mutex


def messages(findings, level):
    return "\n".join(finding.message for finding in findings if finding.level == level)


def test_a_sound_set_up_passes_and_each_unsound_worker_is_named(make_site, make_redis):
    store = make_redis(appendonly="yes")
    site = make_site("monitored", antflow_store_url=store.url)
    site.start_worker(pool="threads", name="sound")
    site.wait_until_workers_answer()
    wait_until(lambda: store.client.exists(store_for(site.app).key("leases")))
    shown = run_in_process(site.app, "doctor", "--json", "--timeout=3")
    assert [finding["level"] for finding in json.loads(shown.stdout)] == ["ok", "ok"]
    assert shown.exit_code == 0

    astray = {"antflow_store_url": site.redis.url}
    site.start_worker(pool="threads", name="astray", settings=astray, wait=False)
    site.start_worker(pool="threads", name="apart", settings={"antflow_namespace": "b"}, wait=False)
    site.module_name = "tests.apps.plain"
    site.start_worker(pool="threads", name="bare", wait=False)
    site.wait_until_workers_answer()
    findings = control.doctor(timeout=3)
    assert "sound@test of group default runs 0 of at most 10,000" in messages(findings, "ok")
    assert "astray@test keeps its limits in another store" in messages(findings, "problem")
    assert "bare@test ignores the limits" in messages(findings, "problem")
    assert "apart@test is in namespace b" in messages(findings, "warning")


def test_doctor_finds_what_holds_calls_back(app, gate, run):
    gate.enter("a", mutex("m"), queue="gpu")
    control.pause("semaphore:db", app=app)
    shown = run("doctor", "--timeout=0.1")
    assert shown.exit_code == 1
    assert "problem  No worker answered" in shown.stdout
    assert "problem  Calls wait for queue gpu, and no worker of group default" in shown.stdout
    assert "warning  semaphore:db: paused." in shown.stdout


def test_doctor_warns_of_a_store_that_can_lose_calls(make_redis):
    server = make_redis(maxmemory="100mb", maxmemory_policy="allkeys-lru")
    with Celery(broker=server.url, fixups=[], set_as_current=False) as app:
        warnings = messages(control.doctor(timeout=0.1, app=app), "warning")
    assert "allkeys-lru" in warnings and "appendonly" in warnings


def test_doctor_accepts_a_policy_that_evicts_only_keys_with_a_ttl(make_redis):
    server = make_redis(maxmemory="100mb", maxmemory_policy="volatile-lru")
    with Celery(broker=server.url, fixups=[], set_as_current=False) as app:
        assert not any("volatile" in it.message for it in control.doctor(timeout=0.1, app=app))


def test_doctor_names_a_result_backend_that_workers_would_refuse_as_the_store(shared_redis):
    broker = f"amqp://127.0.0.1:{free_port()}"
    with Celery(broker=broker, backend=shared_redis.url, fixups=[], set_as_current=False) as app:
        assert "Workers will not start" in messages(control.doctor(timeout=0.1, app=app), "problem")


def test_an_absent_store_or_broker_is_a_finding(app):
    absent = f"redis://127.0.0.1:{free_port()}"
    for broker, store, text in [(absent, absent, absent), (absent, app.conf.broker_url, "broker")]:
        with Celery(broker=broker, fixups=[], set_as_current=False) as other:
            other.conf.antflow_store_url = store
            assert text in messages(control.doctor(timeout=0.1, app=other), "problem")
