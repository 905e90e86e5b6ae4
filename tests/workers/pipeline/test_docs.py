from celery_antflow import Pipeline, Stage
from tests.workers.pipeline.mock import json_server


def test_the_examples_run_in_order_on_a_real_worker(make_site):
    site = make_site("pipeline_docs")
    site.start_worker()
    names = dict(vars(site.tasks))
    assert len(site.tasks.USES) > 3
    for example in site.tasks.USES:
        exec(compile(example, site.tasks.PAGE, "exec"), names)
    site.assert_no_leaks()


def test_the_first_example_outlasts_a_server_error_and_fails_a_batch_with_no_answers(
    make_site, closing, monkeypatch
):
    ended = {"id": "b", "status": "completed", "error_file_id": "file-errors"}
    replies = [(500, {}), (429, {}), (200, {**ended, "output_file_id": "file-out"}), (200, ended)]
    service = closing(json_server(lambda _: replies.pop(0)))
    monkeypatch.setenv("OPENAI_BASE_URL", f"{service}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "mock")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    site = make_site("async_batches")
    site.start_worker(pool="asyncio")
    pipeline = Pipeline([Stage("watch", 1, [site.tasks.watch], call_concurrency=1)])
    answered, unanswered = pipeline.run(["b", "b"])
    assert answered.value == {"answers": "file-out", "errors": "file-errors"}
    assert str(unanswered.error) == "b ended as completed, with no answers."
