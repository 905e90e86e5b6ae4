"""The queue figures, as the command, the function and the exporter give them."""

import json

from celery_antflow import control, install
from celery_antflow.send.brokers import broker_mark
from celery_antflow.store.records import route
from tests.harness import wait_until
from tests.workers.monitor.parking import mutex


def test_only_calls_that_lack_a_worker_are_listed(app, gate, run):
    assert (control.queues(app=app), json.loads(run("queues", "--json").stdout)) == ([], [])
    gate.enter("abc")
    gate.enter("def", mutex("m"))

    wait_until(lambda: control.queues(app=app)[0].longest_wait > 0)
    [queue] = json.loads(run("queues", "--json").stdout)
    assert (set(queue), queue["ready"]) == ({"queue", "ready", "longest_wait", "unstaffed"}, 4)
    assert run("queues").stdout.splitlines()[1].split()[:2] == ["celery", "4"]


def test_a_project_counts_only_the_calls_of_its_own_broker(app, gate):
    gate.enter("a", route=route("*", "exports", broker_mark(app)))
    gate.enter("bc", route=route("default", "exports", broker_mark(app)))
    gate.enter("defg", route=route("default", "exports", "another"))
    assert [queue.ready for queue in control.queues(app=app)] == [7]

    install(app)
    assert [queue.ready for queue in control.queues(app=app)] == [3]
