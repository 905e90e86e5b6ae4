"""A worker's cap, group, namespace and queues."""

import celery_antflow
from celery_antflow import limited_task
from tests.harness import Process, get_all, latch, stays, wait_until
from tests.workers.gate.helpers import final_state, hold_mutex, message_of, wait_in_line


def test_the_cap_counts_all_tasks_and_can_be_changed_live(make_site):
    site = make_site("gate")
    worker = site.start_worker("--max-concurrent-executions=2", pool="threads", concurrency=8)
    results = [site.tasks.plain.delay(wait="go") for _ in range(4)]
    results += [site.tasks.locked.delay(name=str(n), wait="go") for n in range(4)]
    site.wait_for_spans(2)
    stays(lambda: len(site.spans()) == 2, 0.5)
    assert "whole number" in site.run_celery("control", "max_concurrent_executions", "0").stdout
    site.app.control.broadcast("max_concurrent_executions", {"n": 5})
    site.wait_for_spans(5)
    stats = site.app.control.inspect([worker.name], timeout=20, limit=1).stats()
    info = stats[worker.name]["antflow"]
    assert (info["max_concurrent_executions"], info["running"]) == (5, 5)
    latch().open()
    get_all(results)
    assert site.spans().peak() == 5


def test_opposite_orders_a_function_limit_and_a_cap_do_not_deadlock(make_site):
    site = make_site("gate", antflow_max_concurrent_executions=1)
    site.start_workers(2, pool="threads")
    get_all(
        [task.delay(n) for n in range(40) for task in (site.tasks.a_then_b, site.tasks.b_then_a)]
    )
    assert (len(site.spans()), site.spans().peak()) == (80, 1)
    site.assert_no_leaks()


def test_concurrency_counts_for_each_group_and_a_mutex_over_all(make_site):
    site = make_site("gate")
    for group in ("east", "west"):
        site.start_worker(f"--worker-group={group}", pool="threads", concurrency=6, queues=group)
    results = [
        task.apply_async(kwargs={"wait": "go"}, queue=queue)
        for task in (site.tasks.pair, site.tasks.locked)
        for queue in ("east", "west") * 4
    ]
    site.wait_for_spans(4, "pair")
    wait_in_line(*results[-2:])
    latch().open()
    get_all(results)
    assert [spans.peak() for spans in site.spans("pair").by("worker").values()] == [2, 2]
    assert site.spans("locked").peak() == 1


def test_namespaces_share_nothing(make_site):
    site = make_site("gate", antflow_send_to="broker")
    for name in ("one", "two"):
        site.start_worker(pool="threads", queues=name, settings={"antflow_namespace": name})
        site.tasks.locked.apply_async(kwargs={"wait": "go"}, queue=name)
    assert site.wait_for_spans(2, "locked").peak() == 2


def test_a_waiter_runs_only_on_a_worker_of_its_queue(make_site):
    site = make_site("gate")
    site.start_worker(pool="threads")
    other = site.start_worker(pool="threads", queues="a,b")
    holder = hold_mutex(site)
    waiter = wait_in_line(site.tasks.locked.apply_async(("b",), queue="b"))
    site.app.control.cancel_consumer("b", destination=[other.name], reply=True, timeout=20)
    latch("holder").open()
    holder.get(timeout=30)
    wait_until(lambda: message_of(waiter) == "Waiting for a worker on queue b")
    assert site.tasks.locked.delay("overtaker").get(timeout=30) == "overtaker"
    site.app.control.add_consumer("b", destination=[other.name])
    assert waiter.get(timeout=30) == "b"
    assert site.spans(n="b").order("worker") == [other.name]


def test_calls_that_beat_fires_at_a_busy_mutex_wait_skip_or_keep_the_latest(make_site, closing):
    names = ("locked", "skipping", "latest")
    schedule = {name: {"task": f"tests.apps.gate.{name}", "schedule": 0.2} for name in names}
    site = make_site("gate", beat_schedule=schedule, antflow_send_to="broker")
    worker = site.start_worker(pool="threads")
    hold_mutex(site)
    beat = closing(
        Process(
            site.celery_command("beat"),
            site.directory / "beat.log",
            env=site.env(),
            cwd=site.directory,
        )
    )

    def received(name):
        marker = f"Task tests.apps.gate.{name}["
        lines = [
            line for line in worker.log.splitlines() if marker in line and line.endswith("received")
        ]
        return [site.app.AsyncResult(line.split(marker)[1].split("]")[0]) for line in lines]

    wait_until(lambda: all(len(received(name)) > 4 for name in names), 60)
    beat.kill()
    wait_in_line(site.tasks.locked.delay("last"))
    latch("holder").open()
    states = {name: [final_state(result) for result in received(name)] for name in names}
    assert set(states["locked"]) == {"SUCCESS"}
    assert set(states["skipping"]) == {"REVOKED"}
    assert (set(states["latest"][:-1]), states["latest"][-1]) == ({"REVOKED"}, "SUCCESS")
    assert site.spans().peak() == 1


def test_a_worker_with_no_store_refuses_to_start(make_site):
    site = make_site("gate")
    settings = {"broker_url": "filesystem://", "result_backend": None}
    worker = site.start_worker(settings=settings, wait=False)
    assert worker.wait() != 0
    assert "Set antflow_store_url" in worker.log
    assert "Traceback" not in worker.log


def test_celerys_in_process_test_worker_has_the_gate(celery_app, celery_worker):
    @limited_task(app=celery_app, mutex="m", shared=False)
    def token():
        return celery_antflow.current_permit().token

    celery_worker.reload()
    first, second = get_all([token.delay(), token.delay()])
    assert 0 < first < second
