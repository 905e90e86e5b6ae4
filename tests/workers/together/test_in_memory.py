"""`memory://` with messages that are not plain JSON, on a worker in a thread and in eager mode."""

import contextlib
import uuid

import pytest
from celery import Celery
from celery.contrib.testing.worker import start_worker

from celery_antflow import Batch, Debounce, Fair, Pipeline, Stage, Unique, install, limited_task
from tests.harness import get_all


@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize(
    ("serializer", "compression", "value"), [("pickle", None, b"\xff\0"), ("json", "gzip", "é\0")]
)
def test_every_policy_passes_its_arguments_on(request, is_eager, serializer, compression, value):
    if is_eager:
        request.getfixturevalue("antflow")
    app = Celery(broker="memory://", backend="cache+memory://", fixups=[], set_as_current=False)
    app.conf.update(
        task_always_eager=is_eager,
        task_serializer=serializer,
        result_serializer=serializer,
        task_compression=compression,
        accept_content=[serializer],
        antflow_store_url=f"memory://{uuid.uuid4().hex}",
        broker_transport_options={"polling_interval": 0.01},
    )
    install(app)

    def echo(name, **options):
        @limited_task(app=app, name=name, shared=False, **options)
        def task(x):
            return x

        return task

    batched = echo("batched", batch=Batch(2, max_wait=0.1))
    debounced = echo("debounced", debounce=Debounce(0.2, key="all"))
    ordered = echo("ordered", mutex="m", ordered=True, unique=Unique(period=100))
    stages = [Stage("a", 1, [echo("split")], fan_out=True), Stage("b", 2, [batched])]
    pipeline = Pipeline(stages, fair=Fair("t"), mutex="doc", on_conflict="latest")
    with contextlib.nullcontext() if is_eager else start_worker(app, perform_ping_check=False):
        results = [task.delay(value) for task in (batched, batched, debounced, ordered)]
        assert get_all(results) == [value] * 4
        assert ordered.delay(value).id == results[-1].id
        assert pipeline.submit([[value] * 3]).results(timeout=30)[0].value == [value] * 3
