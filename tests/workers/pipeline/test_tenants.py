"""`fair` and `mutex` on a pipeline. `tests/store/pipeline` tries many more orders of events."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery.exceptions import TaskRevokedError

from celery_antflow import ConfigurationError, Fair, Pipeline, Stage, WaitTimeout, mutex
from tests.harness import latch, wait_until

# A stage registers its functions on every app, the shared site's too.
pytestmark = pytest.mark.filterwarnings("ignore:Task name .* is already registered")


def documents(tasks, **options):
    stages = [
        Stage("split", 1, [tasks.parts_of], fan_out=True),
        Stage("embed", 2, [tasks.work_on], queue_capacity=2, queue="forked"),
        Stage("save", 1, [tasks.step.s(name="save")], join=True),
    ]
    return Pipeline(stages, **options)


def version(number, parts=1, **fields):
    return {"id": "a", "version": number, "parts": parts, **fields}


def saved(site):
    return [parts[0]["version"] for parts in site.spans("save").order("n")]


def test_a_stage_tasks_own_fair_holds_in_the_stages_line(site, tasks):
    pipeline = Pipeline([Stage("s", 1, [tasks.fairly])])
    runs = [pipeline.submit([{"tenant": "big", "wait_for": "go"}]) for _ in range(40)]
    runs.append(pipeline.submit([{"tenant": "small"}]))
    latch().open()
    assert all(run.results(timeout=60)[0].is_success for run in runs)
    assert site.spans("work").order("tenant").index("small") <= 2


def test_a_small_item_passes_another_tenants_large_ones_in_the_same_run(site, tasks):
    large = [{"id": n, "tenant": "big", "parts": 20, "wait_for": "go"} for n in range(3)]
    pipeline = documents(tasks, fair=Fair("{item[tenant]}"))
    run = pipeline.submit([*large, {"id": 3, "tenant": "small", "parts": 1}])
    wait_until(lambda: run.stats().stages["split"].succeeded == 2)
    latch().open()
    assert all(result.is_success for result in run.results(timeout=60))
    assert site.spans("work").order("tenant").index("small") <= 8
    assert site.spans("work").peak() == 2


@pytest.mark.parametrize(
    ("on_conflict", "versions", "dropped"),
    [("wait", [1, 2, 3], ""), ("skip", [1], "skipped"), ("latest", [1, 3], "superseded")],
)
def test_an_old_version_is_never_saved_after_a_new_one(site, tasks, on_conflict, versions, dropped):
    pipeline = documents(tasks, mutex="doc-{item[id]}", on_conflict=on_conflict)
    first = pipeline.submit([version(1, parts=5, wait_for="go")])
    site.wait_for_spans(2, "work")
    later = [pipeline.submit([version(number)]) for number in (2, 3)]
    with pytest.raises(WaitTimeout), mutex("doc-a", timeout=0):
        pass
    latch().open()
    results = [run.results(timeout=30)[0] for run in (first, *later)]
    assert saved(site) == versions
    for error in filter(None, (result.error for result in results)):
        assert isinstance(error, TaskRevokedError) and dropped in str(error)
    assert later[0].retry_failed() == 0


def test_replace_terminates_the_old_items_parts(site, tasks):
    pipeline = documents(tasks, mutex="doc-{item[id]}", on_conflict="replace")
    old = pipeline.submit([version(1, parts=20, wait_for="never")])
    site.wait_for_spans(2, "work")
    assert pipeline.submit([version(2)]).results(timeout=30)[0].is_success
    assert "superseded" in str(old.results(timeout=0)[0].error)
    assert (saved(site), site.spans("work").order("version")) == ([2], [1, 1, 2])


def test_an_item_that_lacks_a_key_fails_alone(either):
    pipeline = documents(either.tasks, fair=Fair("{item[tenant]}"), mutex="doc-{item[id]}")
    bad, good = pipeline.run([version(1), version(2, tenant="t")])
    assert (type(bad.error), bad.stage, good.is_success) == (ConfigurationError, "split", True)


def test_an_item_is_skipped_while_other_code_holds_its_mutex(either):
    pipeline = documents(either.tasks, mutex="doc-{item[id]}", on_conflict="skip")
    with ThreadPoolExecutor() as elsewhere, mutex("doc-a"):
        run = elsewhere.submit(pipeline.submit, [version(1)]).result()
        (result,) = run.results(timeout=30)
    assert isinstance(result.error, TaskRevokedError) and "skipped" in str(result.error)
    assert run.stats().cancelled == 1


@pytest.mark.parametrize("failing", ["item", "part"])
def test_under_latest_a_retry_never_overwrites_a_newer_version(either, failing):
    tasks = either.tasks
    stages = [Stage("split", 1, [tasks.parts_of], fan_out=True)] * (failing == "part")
    stages.append(Stage("work", 1, [tasks.work_on]))
    pipeline = Pipeline(stages, mutex="doc-{item[id]}", on_conflict="latest")
    runs = []
    for number in (1, 2):
        runs.append(pipeline.submit([version(number, fails="mended")]))
        assert not runs[-1].results(timeout=30)[0].is_success
    latch("mended").open()
    for run in reversed(runs):
        run.retry_failed()
    old, new = (run.results(timeout=30)[0] for run in runs)
    assert "superseded" in str(old.error) and new.is_success
    assert either.spans("work").order("version") == [1, 2, 2]


def test_a_task_may_name_its_items_mutex(either):
    tasks = either.tasks
    split = Stage("split", 1, [tasks.locking, tasks.parts_of], fan_out=True)
    pipeline = Pipeline([split, Stage("work", 3, [tasks.locking])], mutex="doc-{item[id]}")
    assert pipeline.submit([version(1, parts=3)]).results(timeout=30)[0].is_success
    assert either.spans("work").peak() == 1
