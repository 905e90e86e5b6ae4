"""A call's trace in OpenTelemetry and in Sentry, with their real SDKs on real workers."""

import pytest
from celery.exceptions import WorkerLostError

from celery_antflow import WaitTimeout, status
from tests.harness import RabbitMQ, Site, latch, wait_until


@pytest.fixture(scope="module", params=["main", "pool"])
def site(request):
    """OpenTelemetry starts before the pool does, or in its processes alone as its manual says."""
    with Site("traced", antflow_lease=2, antflow_send_timeout=30) as site:
        site.start_worker(concurrency=3, env={"TRACE_IN": request.param})
        yield site


def send(site, signature):
    """Send the call from a traced process, and return its result."""
    return site.app.AsyncResult(site.tasks.send.delay(signature).get(timeout=30))


def otel(site, title, count=1):
    """Return OpenTelemetry's spans with this name, in the trace of this test's sender."""
    return site.wait_for_spans(count, "otel", title=title, trace=site.spans("traces")[0].otel)


def sentry_errors(site):
    """Return Sentry's events in the trace of this test's sender."""
    trace, events = site.spans("traces")[0].sentry, site.spans("sentry event").order("payload")
    return [event for event in events if event["contexts"]["trace"]["trace_id"] == trace]


def assert_one_sentry_trace(site, runs):
    sender, *others = site.spans("traces").order("sentry")
    assert others == [sender] * runs


def shut_the_door(site):
    site.tasks.hold.delay()
    site.wait_for_spans(1, "hold")


def test_a_retry_stays_in_the_trace_and_does_not_inherit_the_wait(site):
    headers = send(site, site.tasks.retry.s()).get(timeout=30)

    runs, sends = otel(site, "run/retry", 2), otel(site, "apply_async/retry", 2)
    assert set(runs.order("parent")) == set(sends.order("id"))
    assert "antflow_waited" not in headers


def test_each_call_of_a_batch_has_a_run_in_the_trace_of_its_own_sender(site):
    results = [send(site, site.tasks.gather.s(n)) for n in (0, 1)]

    sends = site.wait_for_spans(2, "otel", title="apply_async/gather")
    runs = site.wait_for_spans(2, "otel", title="run/gather")
    assert runs.order("parent") == sends.order("id") and len(set(runs.order("trace"))) == 2
    assert [run.attributes["messaging.message.id"] for run in runs] == [it.id for it in results]
    assert [run.errors for run in runs] == [[], ["ValueError"]]
    assert {run.attributes["antflow.batch_size"] for run in runs} == {2}


@pytest.mark.parametrize("how", ["run", "arun"])
def test_all_stages_of_a_pipeline_are_in_the_trace_of_its_caller(site, how):
    assert site.tasks.run_pipeline.delay(how).get(timeout=30) == [1, 2]

    firsts, seconds = otel(site, "run/first", 2), otel(site, "run/second", 2)
    handed_on = otel(site, "apply_async/second", 2)
    assert set(handed_on.order("parent")) == set(firsts.order("id"))
    assert set(seconds.order("parent")) == set(handed_on.order("id"))
    assert all("antflow.wait_seconds" in run.attributes for run in firsts + seconds)
    assert_one_sentry_trace(site, runs=4)


def test_the_parts_of_an_item_and_their_join_are_in_that_trace_too(site):
    assert site.tasks.run_split.delay().get(timeout=30) == [[0, 1, 2]]
    assert (len(otel(site, "run/first", 3)), len(otel(site, "run/second"))) == (3, 1)
    assert_one_sentry_trace(site, runs=4)


@pytest.mark.parametrize(
    ("name", "args", "error_type"),
    [("impatient", (), WaitTimeout), ("bad_key", ({},), KeyError), ("die", (), WorkerLostError)],
)
def test_a_failure_outside_the_task_reaches_both_once(site, name, args, error_type):
    if name == "impatient":
        shut_the_door(site)
    result = send(site, site.app.signature(name, args))
    with pytest.raises(error_type):
        result.get(timeout=30)

    assert_reported(site, name, result, error_type)


def assert_reported(site, name, result, error_type):
    (sent,), (run,) = otel(site, f"apply_async/{name}"), otel(site, f"run/{name}")
    assert (run.trace, run.parent, run.status) == (sent.trace, sent.id, "ERROR")
    assert [kind.rpartition(".")[2] for kind in run.errors] == [error_type.__name__]
    assert run.description == str(result.result)
    assert run.attributes["messaging.message.id"] == result.id

    # Celery logs the error last, and a call that follows shows that it has done so.
    site.tasks.first.delay(1).get(timeout=30)
    (event,) = sentry_errors(site)
    raised = event["exception"]["values"][-1]
    assert (raised["type"], raised["mechanism"]["handled"]) == (error_type.__name__, False)
    assert event["tags"]["celery_task_id"] == result.id


def test_an_error_in_throws_is_no_error_to_either(site):
    shut_the_door(site)
    send(site, site.tasks.resigned.s())

    (run,) = otel(site, "run/resigned")
    assert (run.status, run.errors, run.attributes["celery.state"]) == ("UNSET", [], "FAILURE")
    site.tasks.first.delay(1).get(timeout=30)
    assert not sentry_errors(site)


def test_the_death_of_a_whole_worker_is_reported_by_another(site):
    doomed = site.start_worker(pool="solo", queues="doomed")
    result = send(site, site.tasks.hold.s().set(queue="doomed"))
    site.wait_for_spans(1, "hold")
    doomed.kill()
    with pytest.raises(WorkerLostError):
        result.get(timeout=30)

    assert_reported(site, "hold", result, WorkerLostError)


def test_with_span_links_a_failure_has_a_trace_of_its_own(make_site):
    site = make_site("traced")
    site.start_worker(pool="threads", env={"TRACE_IN": "main", "TRACE_WITH_LINKS": "1"})
    send(site, site.app.signature("bad_key", ({},)))

    (sent,) = otel(site, "apply_async/bad_key")
    (run,) = site.wait_for_spans(1, "otel", title="run/bad_key")
    assert (run.parent, run.links, run.status) == (None, [sent.trace], "ERROR")


def wait_at_the_door(site, signature):
    """Send a call that must wait for the mutex, and let it in once it has waited a while."""
    shut_the_door(site)
    result = send(site, signature)
    wait_until(lambda: (call := status(result.id)) and call.limit and call.elapsed > 0.3)
    latch("go").open()
    return result


@pytest.mark.parametrize("name", ["enter", "enter_by_store"])
def test_a_wait_shows_in_the_trace_with_its_length_and_its_limit(site, name):
    assert_wait_is_traced(site, name)


def assert_wait_is_traced(site, name):
    result = wait_at_the_door(site, site.app.signature(name, (True,)))
    with pytest.raises(ValueError, match="in the body"):
        result.get(timeout=30)

    (sent,), (wait,), (run,) = (otel(site, f"{it}/{name}") for it in ("apply_async", "wait", "run"))
    assert wait.parent == run.parent == sent.id
    assert wait.attributes["antflow.limit"] == run.attributes["antflow.limit"] == "mutex:door"
    assert 0.3 < run.attributes["antflow.wait_seconds"] == pytest.approx(wait.seconds)
    (event,) = sentry_errors(site)
    assert event["contexts"]["antflow"]["antflow.limit"] == "mutex:door"


def test_a_call_that_times_out_shows_what_it_waited_for(site):
    shut_the_door(site)
    send(site, site.tasks.impatient.s())

    (wait,) = otel(site, "wait/impatient")
    assert (wait.attributes["antflow.limit"], wait.seconds >= 0.299) == ("mutex:door", True)


def test_each_start_of_a_snoozing_call_is_a_run_in_the_one_trace(site):
    send(site, site.tasks.poll.s()).get(timeout=30)

    (sent,), runs = otel(site, "apply_async/poll"), otel(site, "run/poll", 3)
    assert [run.attributes.get("antflow.snoozes") for run in runs] == [None, 1, 2]
    assert {(run.parent, run.status) for run in runs} == {(sent.id, "UNSET")}
    assert not any(run.errors for run in runs)
    assert_one_sentry_trace(site, runs=3)
    assert not sentry_errors(site)


@pytest.mark.slow
def test_a_trace_holds_through_rabbitmq_and_the_asyncio_pool(closing, make_site):
    site = make_site("traced", broker_url=closing(RabbitMQ()).url)
    site.start_worker(pool="asyncio", concurrency=4, env={"TRACE_IN": "main"})
    assert_wait_is_traced(site, "enter_async")
