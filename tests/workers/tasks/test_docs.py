"""A page's examples run in order, as one program in eager mode, and do what the page says."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from celery_antflow import WaitTimeout, control, rate_limit
from celery_antflow.aio import lifespan, lifespans
from tests.harness import wait_until
from tests.harness.pages import examples


class Api:
    """A remote service whose jobs are done at every second look."""

    def __init__(self):
        self.looks = []
        self.reply = SimpleNamespace(status=200, tokens_used=900)

    def is_done(self, job_id):
        self.looks.append({limit.id: (limit.used, limit.size) for limit in control.limits()})
        return len(self.looks) % 2 == 0

    async def is_done_async(self, job_id):
        return self.is_done(job_id)

    def complete(self, prompt):
        return self.reply


@pytest.fixture
def run_page(new_app, antflow, monkeypatch, request):
    """Runs a page's examples, or only those that contain `having`, and returns their names."""
    monkeypatch.setattr(lifespans, "_declared", {})
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(min(seconds, 0.01)))
    # A shared task joins every app, so each test needs task names of its own.
    module = request.node.name
    names = {"__name__": module, "app": new_app(task_eager_propagates=True), "api": Api()}

    def run(page, having=""):
        chosen = [example for example in examples(f"docs/{page}.md") if having in example]
        assert chosen
        for example in chosen:
            exec(compile(example, page, "exec"), names)
        return SimpleNamespace(**names)

    yield run
    lifespan.close()


def limit_met(held, task, *args):
    """Make a call while `held` is taken. Return the limit that it waits for, once it has ended."""
    with ThreadPoolExecutor(1) as thread, held:
        call = thread.submit(task, *args)
        [limit] = wait_until(lambda: [each for each in control.limits() if each.waiting])
    call.result()
    return limit.id


def test_the_mutexes_of_the_limits_page(run_page, antflow):
    page = run_page("limits")
    with antflow.hold("deploy-prod"):
        assert page.deploy("1", "staging") == "1 is on staging"
    assert limit_met(antflow.hold("deploy-prod"), page.deploy, "1") == "mutex:deploy-prod"
    for account in ("account-1", "account-2"):
        assert limit_met(antflow.hold(account), page.transfer, 1, 2, 9) == f"mutex:{account}"


def test_the_semaphores_of_the_limits_page(run_page, antflow):
    page = run_page("limits")
    acme = page.tenant.key("acme")
    with antflow.hold(acme), antflow.hold(page.tenant.key("other").cost(2)):
        page.export("acme")
    assert limit_met(antflow.hold(acme.cost(2)), page.export, "acme") == "semaphore:tenant[acme]"
    with antflow.hold(page.db.cost(7)):
        page.analyse("acme", "paid", 64)
    held = antflow.hold(page.db.cost(8))
    assert limit_met(held, page.analyse, "acme", "paid", 64) == "semaphore:db"


def test_the_throttle_of_the_limits_page_starts_100_calls_a_minute(run_page, antflow):
    page = run_page("limits")
    rate = page.RateLimit(page.send_mail.name, 100, per=60)
    page.send_mail("ana@example.com")
    [limit] = [limit for limit in control.limits() if limit.id == f"rate:{rate.name}"]
    assert (limit.used, limit.size, limit.per) == (1, 100, 60)
    antflow.hold(rate.cost(99))
    with pytest.raises(WaitTimeout):
        antflow.hold(rate)


def test_the_block_of_the_calls_page_takes_one_of_five_places_at_each_look(run_page):
    page = run_page("calls", having="def watch")
    assert page.api.looks == [{f"calls:{page.watch.name}": (1, 5)}] * 2
    assert control.limits() == []


def test_the_calls_page_corrects_its_estimate_of_tokens(run_page):
    page = run_page("calls")
    with rate_limit(page.tokens.cost(200_000 - 900), timeout=0):
        pass
    with pytest.raises(WaitTimeout), rate_limit(page.tokens, timeout=0):
        pass


def test_the_calls_page_backs_off_after_a_refusal(run_page, antflow):
    page = run_page("calls")
    page.api.reply = SimpleNamespace(status=429, headers={"Retry-After": "600"})
    run_page("calls", having="429")
    for limit in (page.requests, page.search):
        with pytest.raises(WaitTimeout):
            antflow.hold(limit)
    rates = {limit.id: limit.current_rate for limit in control.limits()}
    assert rates["rate:search"] == pytest.approx(0.6 * 200)
    antflow.advance(601)
    antflow.hold(page.requests)


def test_the_shared_limiter_of_the_calls_page_counts_in_the_store(run_page):
    page = run_page("calls")
    asyncio.run(page.look("job-1"))
    used, size = page.api.looks[-1]["rate:search-api"]
    assert 0 < used <= 1 and size == 100


def test_the_asyncio_page(run_page):
    page = run_page("asyncio")
    assert {look[f"calls:{page.poll.name}"][1] for look in page.api.looks} == {5}
    assert not page.http.closed
    lifespan.close()
    assert page.http.closed


def test_the_fairness_page_gives_a_paid_tenant_three_starts_for_each_free_one(run_page, antflow):
    page, starts = run_page("fairness"), []
    limit = f"task:{page.export.name}"
    control.set_limit(limit, 1)  # one at a time, so that the order of starts can be seen
    control.pause(limit)

    class Report:
        """The task prints its report's number while it has its permit."""

        def __init__(self, plan):
            self.plan = plan

        def __str__(self):
            starts.append(self.plan)
            return "7"

    with ThreadPoolExecutor(8) as threads:
        try:
            for count, plan in enumerate(["free"] * 4 + ["paid"] * 4, 1):
                threads.submit(page.export, plan, plan, Report(plan))
                wait_until(lambda count=count: [it.waiting for it in control.limits()] == [count])
        finally:
            control.resume(limit)
    assert starts[:4].count("paid") == 3
