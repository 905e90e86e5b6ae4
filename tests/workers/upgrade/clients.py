"""What clients of the upgrade app send. `Site.call` runs these on old or on new code."""

import base64
import contextlib
import importlib
import pickle

from celery import chord

import celery_antflow
from celery_antflow import RateLimit, Semaphore, Snooze


def _tasks():
    # The app module can be imported only while its site is open.
    return importlib.import_module("tests.apps.upgrade")


def pickled_chain(label, **options):
    """Its second link travels inside the first one's message, and holds a `Semaphore` object."""
    tasks = _tasks()
    second = tasks.plain.si("pickled", label).set(semaphore=tasks.tenant.key("acme"))
    first = tasks.migrate.si(f"before {label}")
    return (first | second).apply_async(serializer="pickle", **options)


def send_calls_to_park():
    """Return the task ids, by label. On a Redis broker, priority 0 is the most urgent."""
    tasks = _tasks()
    reports = Semaphore("reports", 1)
    header = [tasks.export.s(f"export {n}", tenant_id=n % 2) for n in range(4)]
    results = {
        "low": tasks.deploy.apply_async(["low"], priority=9),
        "middle": tasks.migrate.apply_async(["middle"], priority=6),
        "urgent": tasks.deploy.apply_async(["urgent"], priority=0),
        "per call": tasks.plain.apply_async(
            ["deploy-prod", "per call"], mutex="deploy-prod", semaphore=reports, priority=3
        ),
        "timed": tasks.deploy_within_an_hour.apply_async(["timed"], priority=9),
        "stale": tasks.deploy_latest.apply_async(["stale"], priority=9),
        "revoked": tasks.deploy.apply_async(["revoked"], priority=9),
        "pickled": pickled_chain("pickled", priority=9).parent,
        "ready 1": tasks.deploy.delay("ready 1", env="staging"),
        "ready 2": tasks.deploy.delay("ready 2", env="staging"),
        "snoozed": tasks.watch.delay("snoozed", until="jobs"),
        "behind the snooze": tasks.watch.delay("behind the snooze", until="jobs"),
    }
    body = chord(header)(tasks.gather.s())
    return {"chord": body.id, **{label: result.id for label, result in results.items()}}


def pause(*limits):
    for limit in limits:
        celery_antflow.control.pause(limit, app=_tasks().app)


def submit_run(run_id, items):
    _tasks().pipeline.submit(items, run_id=run_id)


def send_merged_and_fair_calls():
    """Return the task ids, by label. The first release cannot send these."""
    tasks = _tasks()
    results = {"unique": tasks.sync.delay("repo"), "debounced": tasks.render.delay("draft")}
    tasks.render.delay("final")
    results |= {f"fair {n}": tasks.for_tenant.delay(who) for n, who in enumerate("aaaabb")}
    tasks.documents.submit(["abcd", "ef"], run_id="in-parts")
    return {label: result.id for label, result in results.items()}


def send_deploy(label, until=None):
    return _tasks().deploy.delay(label, env="live", until=until).id


def send_backlog(count):
    for n in range(count):
        _tasks().deploy.delay(n, env="backlog")


def spend(name, wanted):
    """Take up to `wanted` units of a rate of 10 a day, and return how many there were."""
    _tasks()
    spent = 0
    with contextlib.suppress(celery_antflow.WaitTimeout):
        while spent < wanted:
            with celery_antflow.rate_limit(RateLimit(name, 10, per=86400), timeout=0):
                spent += 1
    return spent


def _values():
    return [
        Semaphore("db", 10),
        Semaphore("tenant", 2, key="{tenant_id}").key("acme").cost(2),
        Semaphore("gpu", 1, scope="worker"),
        RateLimit("api", 100, per=1, burst=5),
        Snooze(30),
        celery_antflow.WaitTimeout("Too long.", 2.5),
        celery_antflow.ConfigurationError("Wrong."),
        celery_antflow.StoreUnavailable("Away."),
        celery_antflow.LeaseLost("Lost."),
        celery_antflow.CallDropped("Dropped."),
    ]


def pickle_values():
    """Pickle what users put in signatures and beat's schedule, and what results hold."""
    values = _values()
    # A limit that has been used carries more than a new one.
    _tasks().plain.apply_async(["unused", "unused"], semaphore=values[0], queue="nowhere")
    return base64.b64encode(pickle.dumps(values)).decode()


def use_pickled_values(pickled):
    """Check that they open as what they were, and that the limits among them work."""
    _tasks()
    values = pickle.loads(base64.b64decode(pickled))
    for value, expected in zip(values, _values(), strict=True):
        assert (type(value), repr(value)) == (type(expected), repr(expected))
    db, tenant, _, api, *_ = values
    with celery_antflow.concurrency_limit(db, tenant), celery_antflow.rate_limit(api):
        return sorted(limit.id for limit in celery_antflow.control.limits())
