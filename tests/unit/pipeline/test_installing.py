"""Each app that installs the package has the tasks that pipelines need."""

import pytest
from celery import Celery, _state

import celery_antflow
from celery_antflow import Stage
from celery_antflow.pipeline.definition.step import Step


def stage_function(item):
    return item


@pytest.mark.parametrize("is_finalized", [False, True])
def test_tasks_are_registered_though_celery_has_forgotten_its_shared_ones(
    monkeypatch, is_finalized
):
    # As Celery's `celery_app` fixture does after each test.
    monkeypatch.setattr(_state, "_on_app_finalizers", set())
    Stage("s", 1, [stage_function])
    _state._on_app_finalizers.clear()
    monkeypatch.setattr(_state._tls, "current_app", None)
    monkeypatch.setattr(_state, "default_app", None)
    app = Celery(broker="memory://", fixups=[])
    if is_finalized:
        app.finalize()
    celery_antflow.install(app)
    assert {"celery_antflow.split", f"{__name__}.stage_function"} <= set(app.tasks)


def test_a_stored_header_of_a_pipeline_that_splits_is_read():
    header = (
        '{"format":2,"workers":3,"pipeline":"p","stage":"read","number":3,"stage_number":2,'
        '"in_run":true,"pipeline_splits":true,"of_parts":true}'
    )
    step = Step.of({"antflow_stage": header})
    assert (step.place.id, step.place.size, step.of_parts) == ("stage:p/read", 3, True)
