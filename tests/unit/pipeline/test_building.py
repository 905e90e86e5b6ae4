"""An invalid pipeline is refused when it is built."""

import pytest
from celery import Celery, group, signature

from celery_antflow import ConfigurationError, Pipeline, Stage

UPLOAD = signature("files.upload")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"workers": 0}, "workers must be a whole number"),
        ({"workers": True}, "workers must be a whole number"),
        ({"tasks": []}, "tasks must be a list"),
        ({"tasks": UPLOAD}, "tasks must be a list"),
        ({"tasks": ["files.upload"]}, "is not a task"),
        ({"tasks": [lambda item: item]}, "top level of a module"),
        ({"tasks": [group(UPLOAD, UPLOAD)]}, "group is not one task"),
        ({"tasks": [UPLOAD.clone().set(task_id="x")]}, "would share the id"),
        ({"tasks": [UPLOAD.clone().set(concurrency=2)]}, "concurrency= cannot be set for one call"),
        ({"queue_capacity": 0}, "use pull=True"),
        ({"queue_capacity": 1.5}, "queue_capacity must be a whole number"),
        ({"queue_capacity": 5, "pull": True}, "pull=True has no buffer"),
        ({"reserve": True}, "needs pull=True"),
        ({"pull": True, "retry": "per_stage"}, "cannot go with retry='per_stage'"),
        ({"retry": "always"}, "'per_task' or 'per_stage'"),
        ({"stage_attempts": 5}, "needs retry='per_stage'"),
        ({"retry": "per_stage", "task_attempts": 2}, "needs retry='per_task'"),
        ({"task_attempts": 0}, "task_attempts must be"),
        ({"task_wait_seconds": -1}, "task_wait_seconds"),
        ({"task_concurrency_limits": {"uplaod": 2}}, "use one of files.upload"),
        ({"task_concurrency_limits": {"upload": 0}}, "must be a whole number"),
        ({"task_concurrency_limits": 2}, "must be a dict"),
        (
            {"tasks": [UPLOAD, signature("b.upload")], "task_concurrency_limits": {"upload": 1}},
            "more than one of its tasks",
        ),
        ({"call_concurrency": 0}, "call_concurrency"),
        ({"call_rate_burst": 5}, "Set call_rate too"),
        ({"queue": ""}, "name of a Celery queue"),
        ({"allow_failed_parts": True}, "needs join=True"),
        ({"allow_failed_parts": True, "join": True, "unpack_args": True}, "must get the list"),
        ({"unpack_args": 1}, "must be True or False"),
        ({"skip_if": True}, "skip_if must be a function"),
        ({"on_failure": UPLOAD}, "on_failure must be a function"),
    ],
)
def test_a_bad_stage_is_refused_by_name(options, complaint):
    with pytest.raises(ConfigurationError, match="'mine'") as refusal:
        Stage(**{"name": "mine", "workers": 1, "tasks": [UPLOAD], **options})
    assert complaint in str(refusal.value)


def stage(name="a", **options):
    return Stage(name, 1, [UPLOAD], **options)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: stage("a/b"), "hold a '/'"),
        (lambda: Pipeline([]), "one or more Stage"),
        (lambda: Pipeline([UPLOAD]), "is not a Stage"),
        (lambda: Pipeline([stage(), stage()]), "'a' is there twice"),
        (lambda: Pipeline([stage(pull=True)]), "'a' is the first"),
        (lambda: Pipeline([stage()], name=""), "must not be empty"),
        (lambda: Pipeline([stage()], name="n" * 1024), "the bound is 1,024"),
        (lambda: Pipeline([stage()], on_complete="notify"), "on_complete of pipeline 'a'"),
        (lambda: Pipeline([stage()], mutex="doc-{id}"), "Its arguments are: item"),
        (lambda: Pipeline([stage()], mutex=["a", "b"]), "must be one name"),
        (lambda: Pipeline([stage()], on_conflict="latest"), "needs a mutex"),
        (lambda: Pipeline([stage()], mutex="m", on_conflict="new"), "on_conflict of pipeline 'a'"),
        (lambda: Pipeline([stage()], fair="{item}"), "fair of pipeline 'a' must be a Fair"),
        (lambda: Pipeline([stage()], collect_results="no"), "must be True or False"),
        (lambda: Pipeline([stage()], mutex="m").s(1), "it has mutex=, which needs a run"),
        (lambda: Pipeline([stage(on_success=print)]).s(1), "stage 'a' has on_success="),
        (lambda: Pipeline([stage()]).run("a.jsonl"), "Put a single item in a list"),
        (lambda: Pipeline([stage()]).submit([1], run_id=7), "run_id must be text"),
    ],
)
def test_a_bad_pipeline_or_call_is_refused(build, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        build()


def test_the_name_comes_from_the_stages():
    assert Pipeline([stage("a"), stage("b")]).name == "a+b"


def test_an_app_without_install_is_refused():
    app = Celery(broker="memory://", set_as_current=False)
    with pytest.raises(ConfigurationError, match=r"install\(app\)"):
        Pipeline([Stage("a", 1, [app.signature("files.upload")])]).submit([1])
