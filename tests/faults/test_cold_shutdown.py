from tests.harness import latch


def test_an_error_in_celerys_shutdown_does_not_fail_the_call_that_it_interrupts(make_site):
    site = make_site("cold")
    worker = site.start_worker(pool="threads", env={"QUIT_IN_KEY": "1"})
    site.tasks.busy.delay()
    latch("busy").wait()
    result = site.tasks.struck.delay()
    worker.wait_for_log("worker: Hitting Ctrl+C again")
    latch().open()
    worker.wait()
    site.start_worker(pool="threads")
    assert result.get(timeout=30) == "ran"
