"""Bad options fail where they are written, and name the option and the fix."""

import pickle
from datetime import timedelta

import pytest
from celery import Task

from celery_antflow import ConfigurationError, RateLimit, Semaphore, Snooze, install, limited_task
from celery_antflow.tasks.decorator import register_function
from celery_antflow.tasks.plans import is_limited, plan_for

db = Semaphore("db", 10)
api = RateLimit("api", 10)


def deploy(tenant_id, env="prod"):
    """Ships it."""


def ids(task, *args, group="default"):
    return [need.id for need in plan_for(task, args, {}, {}, group).needs]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 0}, "concurrency of deploy must be a whole number, 1 or more, not 0"),
        ({"concurrency": "3"}, "concurrency of deploy must be a whole number"),
        ({"concurrency": True}, "concurrency of deploy must be a whole number"),
        ({"concurrency": 2.5}, "concurrency of deploy must be a whole number"),
        ({"concurrency": 10**400}, "concurrency of deploy must be a number within"),
        ({"concurency": 3}, "Did you mean concurrency="),
        ({"semaphores": [db]}, "Did you mean semaphore="),
        ({"mutex": True}, "mutex of deploy must be a name"),
        ({"mutex": ""}, "mutex of deploy must be a name"),
        ({"mutex": db}, "mutex of deploy must be a name"),
        ({"mutex": "x" * 1025}, "the bound is 1,024"),
        ({"mutex": "deploy-{stage}"}, "names {stage}.*Its arguments are: tenant_id, env"),
        ({"mutex": "deploy-{}"}, "no such argument"),
        ({"mutex": "deploy-{2}"}, "no such argument"),
        ({"mutex": "deploy-{env"}, "Write a literal brace twice"),
        ({"mutex": "deploy-{env!r}"}, "cannot use !r"),
        ({"mutex": lambda stage: stage}, "takes 'stage', but the task has no such argument"),
        ({"mutex": [f"m{n}" for n in range(33)]}, "the bound is 32"),
        ({"semaphore": "db"}, r"must be a Semaphore, such as Semaphore\('db', 10\)"),
        ({"semaphore": api}, "A RateLimit goes in throttle="),
        ({"semaphore": db.cost(11)}, "can never fit semaphore:db"),
        ({"semaphore": Semaphore("t", 1, key="{env}").cost(2)}, "can never fit"),
        ({"semaphore": Semaphore("t", 1, key="{tenant}")}, "names {tenant}"),
        ({"throttle": "100/fortnight"}, "text such as '100/m'"),
        ({"throttle": 100}, "text such as '100/m'"),
        ({"throttle": "0/s"}, "throttle of deploy must be a number above 0"),
        ({"throttle": RateLimit("api", 1, scope="process")}, "Drop the scope"),
        ({"rate_limit": api}, "pass the RateLimit as throttle="),
        ({"on_conflict": "drop"}, "must be 'wait', 'skip', 'latest' or 'replace'"),
        ({"send_to": "redis"}, "send_to of deploy must be 'broker' or 'store', not 'redis'"),
        ({"wait_timeout": -1}, "wait_timeout of deploy must be a number, 0 or more"),
        ({"call_concurrency": 0}, "call_concurrency of deploy"),
        ({"call_rate": float("nan")}, "call_rate of deploy"),
        ({"call_rate": 1, "call_rate_period": 0}, "call_rate_period of deploy"),
        ({"call_rate_burst": 1}, "Set call_rate too"),
    ],
)
def test_a_bad_option_fails_at_import(new_app, options, message):
    with pytest.raises(ConfigurationError, match=message):
        limited_task(app=new_app(), **options)(deploy)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Semaphore("", 1), "needs a name"),
        (lambda: Semaphore(3, "db"), "name of a Semaphore must be text"),
        (lambda: Semaphore("db", 0), "size of Semaphore 'db' must be a whole number"),
        (lambda: Semaphore("db", lambda: 1), "Add key="),
        (lambda: Semaphore("db", 1, key=42), "must be a template"),
        (lambda: Semaphore("db", 1, scope="process"), "must be 'global' or 'worker'"),
        (lambda: db.cost(0.5), "cost of Semaphore 'db' must be a whole number"),
        (lambda: db.key(None), "is None"),
        (lambda: db.key(object()), "memory address"),
        (lambda: RateLimit("api", -1), "rate of RateLimit 'api' must be a number above 0"),
        (lambda: RateLimit("api", 1, per="minute"), r"period \(per=\)"),
        (lambda: RateLimit("api", 1, burst=0), "burst of RateLimit 'api'"),
        (lambda: RateLimit("api", 1, scope="worker"), "must be 'global' or 'process'"),
        (lambda: api.cost(-1), "0 or more"),
        (lambda: api.backoff("soon"), "backs off must be a number"),
        (lambda: api.adjust(float("inf")), "adjust RateLimit 'api' must be a number"),
        (lambda: Snooze(-1), "0 or more"),
        (lambda: limited_task(3), "takes its options by name"),
        (lambda: register_function(lambda: 1), "top level of a module"),
    ],
)
def test_a_bad_value_is_refused_at_once(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()


@pytest.mark.parametrize(
    ("option", "meant"), [("sendto", "send_to"), ("send_too", "send_to"), ("mutex_key", "mutex")]
)
def test_an_option_close_to_one_of_ours_gets_a_warning(new_app, option, meant):
    with pytest.warns(UserWarning, match=f"option {option}=. Did you mean {meant}=") as caught:
        task = limited_task(app=new_app(), **{option: "x"})(deploy)
    assert caught[0].filename == __file__
    assert getattr(task, option) == "x"


@pytest.mark.filterwarnings("error")
def test_the_options_of_celery_and_of_a_base_class_are_left_alone(new_app):
    class Mailing(Task):
        send_to = mutex_key = None

    options = {"send_to": "ops", "mutex_key": "k", "send_events": False, "retry_backoff": 2}
    task = limited_task(app=new_app(), base=Mailing, **options)(deploy)
    assert (task.send_to, task.mutex_key) == ("ops", "k")


def test_a_task_cannot_be_decorated_again(new_app):
    app = new_app()
    with pytest.raises(ConfigurationError, match=r"in place of @app.task"):
        limited_task(concurrency=1)(app.task(deploy))
    assert not app.finalized


def test_a_plain_task_refuses_a_rate_limit_object(new_app):
    app = new_app()
    with pytest.raises(ConfigurationError, match="throttle="):
        app.task(deploy, rate_limit=api, lazy=False, shared=False)


def test_limits_have_the_ids_that_operators_type(new_app):
    tenant = Semaphore("tenant", 2, key="{tenant_id}")
    task = limited_task(
        app=new_app(),
        name="shop.deploy",
        concurrency=3,
        mutex="deploy-{env}",
        semaphore=[db, tenant],
        throttle="100/m",
    )(deploy)
    assert ids(task, "acme") == [
        "mutex:deploy-prod",
        "semaphore:tenant[acme]",
        "rate:shop.deploy",
        "task:shop.deploy",
        "semaphore:db",
    ]
    assert "task:shop.deploy[eu]" in ids(task, "acme", group="eu")


def test_throttles_in_text_keep_their_own_buckets(new_app):
    task = limited_task(app=new_app(), name="t", throttle=["0.5/s", "100/h"])(deploy)
    needs = plan_for(task, (), {}, {}, "default").needs
    assert [(n.id, n.size, n.per, n.capacity) for n in needs] == [
        ("rate:t/h", 100, 3600, 100),
        ("rate:t/s", 0.5, 1, 1),
    ]


def test_celerys_options_and_a_base_class_are_kept(new_app):
    class Audited(Task):
        throttled = False

    new_app()
    task = limited_task(base=Audited, acks_late=True, rate_limit="1/s", throttled=True)(deploy)
    assert isinstance(task, Audited)
    assert (task.acks_late, task.rate_limit, task.throttled) == (True, "1/s", True)
    assert (task.name, task.__doc__) == (f"{__name__}.deploy", "Ships it.")
    with pytest.raises(TypeError, match="tenant_id"):
        task.delay()


def test_a_bare_task_and_one_with_only_call_limits_skip_the_gate(new_app):
    app = new_app()
    assert not is_limited(limited_task(deploy), {})
    assert not is_limited(limited_task(app=app, name="poll", call_concurrency=2)(deploy), {})


@pytest.mark.parametrize("registered", ["before install", "after install"])
def test_annotations_limit_someone_elses_task(new_app, registered):
    annotation = {"antflow": {"concurrency": 4, "mutex": "send-{env}"}}
    app = new_app(install=False, task_annotations={"pkg.send": annotation})
    if registered == "before install":
        app.task(deploy, name="pkg.send", lazy=False)
    install(app)
    app.task(deploy, name="pkg.send")
    assert ids(app.tasks["pkg.send"], "acme") == ["mutex:send-prod", "task:pkg.send"]


def test_an_annotation_for_all_tasks_adds_to_a_tasks_own(new_app):
    annotations = {"t": {"antflow": {"mutex": "m"}}, "*": {"antflow": {"concurrency": 9}}}
    task = new_app(task_annotations=annotations).task(deploy, name="t", lazy=False, shared=False)
    assert ids(task, "acme") == ["mutex:m", "task:t"]


def test_an_annotation_beats_the_decorator_option_by_option(new_app):
    app = new_app(task_annotations={"t": {"antflow": {"concurrency": 9}}})
    task = limited_task(app=app, name="t", concurrency=1, mutex="m")(deploy)
    needs = plan_for(task, (), {}, {}, "default").needs
    assert [(need.id, need.size) for need in needs] == [("mutex:m", 1), ("task:t", 9)]


@pytest.mark.parametrize(
    ("annotation", "message"),
    [({"limit": 4}, "unknown antflow option 'limit'"), (4, "must be a dict of options")],
)
def test_a_bad_annotation_fails_when_the_task_is_registered(new_app, annotation, message):
    app = new_app(task_annotations={"t": {"antflow": annotation}})
    with pytest.raises(ConfigurationError, match=message):
        app.task(deploy, name="t", lazy=False, shared=False)


def test_a_snooze_survives_the_trip_from_a_pool_process():
    assert pickle.loads(pickle.dumps(Snooze(timedelta(minutes=2)))).seconds == 120
