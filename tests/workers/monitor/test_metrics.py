import urllib.request

import pytest
from celery import Celery
from prometheus_client.parser import text_string_to_metric_families

from celery_antflow import control
from celery_antflow.monitor.collector import StoreCollector
from celery_antflow.store.records import tag
from celery_antflow.tasks.limits_header import needs_in_header
from tests.harness import free_port, wait_until
from tests.workers.monitor.parking import Gate, mutex, semaphore


@pytest.fixture
def serve(closing):
    def serve(app):
        server = closing(control.metrics(port=0, app=app))
        servers.append(server)
        return server

    servers = []
    yield serve
    for server in servers:
        server.shutdown()


def scrape(server):
    """Return the samples by their name and their labels, the namespace left out."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{server.server_port}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (sample.name, *filter(None, map(sample.labels.get, ["limit", "le", "queue"]))): sample.value
        for family in families
        for sample in family.samples
    }


def test_keys_are_added_up_under_their_family(app, gate, serve):
    gate.enter("abc", semaphore("tenant", 2, "acme"))
    gate.enter("defg", semaphore("tenant", 1, "globex"))
    gate.enter("h", mutex("deploy-prod", family='deploy-"{env}"\n'))
    control.pause("semaphore:tenant[globex]", app=app)
    server = serve(app)
    samples = scrape(server)
    assert server.server_address[0] == "127.0.0.1"
    labels = {key[1] for key in samples if key[0].startswith("antflow_limit")}
    assert labels == {"semaphore:tenant", 'mutex:deploy-"{env}"\n'}
    expected = {"used": 3, "size": 3, "keys": 2, "waiting": 4, "paused": 1}
    assert {it: samples[f"antflow_limit_{it}", "semaphore:tenant"] for it in expected} == expected
    wait_until(lambda: scrape(server)["antflow_limit_longest_wait_seconds", "semaphore:tenant"] > 0)


def test_hand_overs_and_their_waits_outlast_the_line(app, gate, serve):
    gate.enter("abc", mutex("m"), slots=1)
    wait_until(lambda: control.limits(app=app)[0].longest_wait > 0.05)
    for task_id in "abc":
        gate.leave(task_id)
        gate.claim()
    samples = scrape(serve(app))
    assert samples["antflow_handovers_total", "mutex:m"] == 2
    assert samples["antflow_wait_seconds_bucket", "mutex:m", "0.01"] == 0
    assert samples["antflow_wait_seconds_bucket", "mutex:m", "600.0"] == 2
    assert 0.09 < samples["antflow_wait_seconds_sum", "mutex:m"] < 120
    assert samples["antflow_limit_waiting", "mutex:m"] == 0


def test_limits_that_are_named_for_one_call_share_a_few_labels(app, gate, serve):
    def named_for(n):
        return {"v": 1, "mutex": [f"order-{n}"], "semaphore": [{"name": f"shop-{n}", "size": 1}]}

    gate.enter_each({str(n): needs_in_header(named_for(n)) for n in range(130)})
    used = {key[1]: it for key, it in scrape(serve(app)).items() if key[0] == "antflow_limit_used"}
    assert (len(used), used["mutex:*"], used["semaphore:*"]) == (102, 130, 30)


def test_every_series_has_a_namespace_label_that_kubernetes_leaves_alone(app, gate):
    gate.enter("ab", mutex("m"))
    labels = [each.labels for family in StoreCollector(app).collect() for each in family.samples]
    names = {(each["namespace"], each["antflow_namespace"]) for each in labels}
    assert names == {(app.conf.antflow_namespace,) * 2}


def test_a_queue_reads_0_before_and_after_its_ready_calls(app, gate, serve):
    server = serve(app)
    assert scrape(server)["antflow_queue_ready", "celery"] == 0
    gate.enter("ab", queue='odd "name"')
    wait_until(lambda: scrape(server)["antflow_queue_longest_wait_seconds", 'odd "name"'] > 0)
    assert scrape(server)["antflow_queue_ready", 'odd "name"'] == 2

    for task_id in "ab":
        gate.exchange(revoke=[tag("task", task_id)])
    assert scrape(server)["antflow_queue_ready", 'odd "name"'] == 0


def test_a_lease_that_is_reaped_is_counted(app, gate, serve):
    server = serve(app)
    assert scrape(server)["antflow_lost_leases_total",] == 0
    Gate(app, "dead@test", ttl=0.01)
    wait_until(lambda: gate.beat() and scrape(server)["antflow_lost_leases_total",] == 1)


def test_an_absent_store_reads_as_down(serve):
    with Celery(broker=f"redis://127.0.0.1:{free_port()}", fixups=[], set_as_current=False) as app:
        assert scrape(serve(app)) == {("antflow_up",): 0}


def test_a_port_in_use_gets_one_line(app, serve, run):
    shown = run("metrics", f"--port={serve(app).server_port}")
    assert (shown.exit_code, shown.stderr.count("\n")) == (69, 1)
