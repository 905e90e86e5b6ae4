"""A worker that cannot keep a task's promises does not start."""


def refusal(site, **options):
    worker = site.start_worker(wait=False, **options)
    assert worker.wait(timeout=90) != 0
    assert " ready." not in worker.log
    return worker.log


def test_a_limited_task_stops_a_worker_without_install(make_site):
    log = refusal(make_site("forgot_install"))
    assert "deploy has limits" in log
    assert "Add celery_antflow.install(app)" in log


def test_an_async_task_stops_a_gevent_worker_and_names_a_pool_that_works(make_site):
    log = refusal(make_site("coroutines"), pool="gevent")
    assert "is an `async def` task" in log
    assert "--pool=threads" in log
