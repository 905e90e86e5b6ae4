"""Direct calls, `apply()` and eager mode take a task's limits in the calling thread."""

import asyncio
import time

import pytest
from celery import Task, chord, current_task, states
from celery.exceptions import TaskRevokedError

from celery_antflow import (
    CallDropped,
    RateLimit,
    Semaphore,
    Snooze,
    WaitTimeout,
    concurrency_limit,
    current_permit,
    limited_task,
    mutex,
    rate_limit,
)
from celery_antflow.store import clock
from tests.harness import stays, wait_until

WAYS = {
    "direct": lambda task, *args: task(*args),
    "apply": lambda task, *args: task.apply(args).get(),
    "eager": lambda task, *args: task.delay(*args).get(),
}
every_way = pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)


def must_not_run(n=None):
    pytest.fail("ran")


@pytest.fixture
def offline_app(new_app):
    """Has no server, and its snoozes move the store's clock."""
    app = new_app()
    clock.skipping_sleeps.add(app.conf.antflow_store_url)
    return app


@every_way
def test_a_call_waits_for_its_mutex_holds_it_and_gives_it_back(app, call, elsewhere, is_free):
    @limited_task(app=app, mutex="deploy-{env}")
    def deploy(env):
        return is_free("deploy-prod"), current_permit().token

    with mutex("deploy-prod") as earlier:
        future = elsewhere(call, deploy, "prod")
        stays(lambda: not future.done(), 0.2)
    was_free, token = future.result(30)
    assert not was_free
    assert token > earlier.token
    assert is_free("deploy-prod")
    assert current_permit() is None


@every_way
def test_a_failing_call_gives_its_permits_back(app, call, is_free):
    @limited_task(app=app, mutex="m")
    def fail():
        raise KeyError("no")

    with pytest.raises(KeyError):
        call(fail)
    assert is_free("m")


@every_way
def test_a_call_never_waits_for_what_its_thread_holds(new_app, call, is_free):
    app = new_app()

    @limited_task(app=app, mutex="m", concurrency=1, wait_timeout=5)
    def countdown(n):
        with mutex("m", timeout=0) as permit:
            assert permit.token == current_permit().token
        rest = countdown(n - 1) if n else []
        assert not is_free("m")
        return [n, *rest]

    assert call(countdown, 3) == [3, 2, 1, 0]
    assert is_free("m")


@every_way
def test_wait_timeout_ends_the_wait(app, call, elsewhere):
    task = limited_task(app=app, mutex="m", wait_timeout=0.05)(must_not_run)
    with mutex("m"), pytest.raises(WaitTimeout):
        elsewhere(call, task).result(30)


def test_a_skipped_call_is_revoked_with_the_rest_of_its_chain(app, elsewhere):
    task = limited_task(app=app, mutex="m", on_conflict="skip")(must_not_run)
    with mutex("m"):
        result = elsewhere(task.delay).result(30)
        assert result.state == states.REVOKED
        with pytest.raises(TaskRevokedError, match="m"):
            elsewhere((task.s() | task.s()).apply).result(30).get()
        with pytest.raises(CallDropped):
            elsewhere(task).result(30)


def test_a_call_whose_key_fails_does_not_run(app):
    task = limited_task(app=app, mutex=lambda n: 1 / n)(must_not_run)
    assert isinstance(task.delay(0).result, ZeroDivisionError)


def test_limits_for_one_call_last_through_retries_but_reach_no_other_task(new_app):
    app, db, seen = new_app(), Semaphore("db", 1), []

    def note(name):
        seen.append((name, sorted(current_task.request.antflow_permit.slots)))

    @limited_task(app=app, concurrency=1, name="child")
    def child():
        note("child")

    @app.task(bind=True)
    def plain(self):
        note(self.request.retries)
        if not self.request.retries:
            raise self.retry(headers={"trace": 1})
        assert self.request.headers == {"trace": 1}
        child.apply_async(headers=self.request.headers)

    plain.apply_async(mutex="m", semaphore=db).get()
    both = ["mutex:m", "semaphore:db"]
    assert seen == [(0, both), (1, both), ("child", ["task:child"])]


def test_an_eager_retry_gives_everything_back_and_takes_it_anew(new_app):
    tokens = []

    @limited_task(app=new_app(), mutex="m", autoretry_for=(KeyError,), max_retries=2)
    def flaky():
        tokens.append(current_permit().token)
        raise KeyError

    assert flaky.delay().state == states.FAILURE
    assert len(set(tokens)) == 3


@every_way
def test_a_snooze_keeps_the_permits_and_costs_no_retry(offline_app, call, is_free):
    seen = []

    @limited_task(app=offline_app, bind=True, mutex="m", autoretry_for=(Exception,))
    def poll(self):
        seen.append((self.request.snoozes, self.request.retries, current_permit().token))
        if self.request.snoozes < 1500:  # deeper than Python lets a function recurse
            raise Snooze(0)
        return is_free("m")

    assert call(poll) is False
    assert seen == [(n, 0, seen[0][2]) for n in range(1501)]


def test_a_snooze_sleeps_on_the_stores_clock_and_is_charged_again(new_app, elsewhere):
    app, starts = new_app(), RateLimit("starts", 2, per=10**6)
    runs = []

    @limited_task(app=app, bind=True, throttle=starts)
    def poll(self):
        runs.append(self.request.snoozes)
        if not self.request.snoozes:
            raise Snooze(3600)

    future = elsewhere(poll.delay)
    wait_until(lambda: runs)
    stays(lambda: runs == [0], 0.1)
    wait_until(lambda: clock.advance(app.conf.antflow_store_url, 3600) or future.done())
    assert runs == [0, 1]
    with pytest.raises(WaitTimeout), rate_limit(starts, timeout=0):
        pass


def test_a_plain_task_can_snooze_in_eager_mode(offline_app):
    @offline_app.task(bind=True)
    def poll(self):
        if self.request.snoozes < 2:
            raise Snooze(3600)
        return self.request.snoozes

    assert poll.delay().get() == 2


def test_an_eager_canvas_runs_with_no_server(new_app):
    app = new_app()

    @limited_task(app=app, concurrency=1, mutex="m")
    def double(n):
        return 2 * n

    @limited_task(app=app, mutex="m")
    def total(numbers):
        return sum(numbers)

    canvas = chord([double.s(n) for n in range(5)], total.s()) | double.s().set(mutex="other")
    assert canvas.delay().get() == 40


@every_way
def test_a_base_classes_call_runs_once_inside_the_limits(app, call, is_free):
    seen = []

    class InContext(Task):
        def __call__(self, *args, **kwargs):
            seen.append(is_free("m"))
            return super().__call__(*args, **kwargs)

    @limited_task(app=app, base=InContext, mutex="m")
    def task():
        return current_permit().token

    assert call(task) > 0
    assert seen == [False]


@every_way
def test_a_class_based_task_takes_its_annotation(new_app, call, is_free):
    app = new_app(task_annotations={"pkg.send": {"antflow": {"mutex": "to-{address}"}}})

    class Send(Task):
        name = "pkg.send"

        def run(self, address):
            return is_free("to-ada")

    assert call(app.register_task(Send), "ada") is False


def test_arguments_may_have_any_name(app):
    @limited_task(app=app, mutex="{task}")
    def task(task, args, kwargs):
        return task

    assert task(task=1, args=2, kwargs=3) == 1
    assert task.delay(task=1, args=2, kwargs=3).get() == 1


def test_direct_calls_from_many_threads_keep_to_the_limit(app, elsewhere):
    inside, peaks = set(), []

    @limited_task(app=app, concurrency=3)
    def work(n):
        inside.add(n)
        peaks.append(len(inside))
        wait_until(lambda: max(peaks) >= 3)
        time.sleep(0.01)
        inside.remove(n)

    app.finalize()  # Celery's lazy binding is not thread-safe.
    for future in [elsewhere(work, n) for n in range(12)]:
        future.result(30)
    assert max(peaks) == 3


def test_awaited_calls_keep_to_the_limit_and_see_their_own_requests(app):
    inside, peaks = set(), []

    @limited_task(app=app, bind=True, concurrency=3)
    async def work(self, n):
        inside.add(n)
        peaks.append(len(inside))
        while max(peaks) < 3:
            await asyncio.sleep(0.01)
        inside.remove(n)
        if not self.request.snoozes:
            raise Snooze(0.01)
        return self.request.args, current_permit().token

    async def main():
        return await asyncio.gather(*map(work, range(12)))

    args, tokens = zip(*asyncio.run(main()), strict=True)
    assert args == tuple((n,) for n in range(12))
    assert len(set(tokens)) == 12
    assert max(peaks) == 3
    assert work.request.called_directly and not current_task


@pytest.mark.parametrize("way", ["apply", "eager"])
def test_async_tasks_call_each_other_without_waiting_for_themselves(app, way):
    db = Semaphore("db", 1)

    @limited_task(app=app, bind=True, mutex="m", semaphore=db, wait_timeout=5)
    async def nest(self, depth):
        async with mutex("m", timeout=0):
            with pytest.raises(WaitTimeout):
                async with concurrency_limit(db, timeout=0):
                    pass
        if depth == 0:
            return []
        below = await nest(depth - 1) if depth % 2 else nest.delay(depth - 1).result
        return [self.request.args[0], *below]

    assert WAYS[way](nest, 5) == [5, 4, 3, 2, 1]


def test_celerys_map_and_chunks_run_an_async_task(app):
    @limited_task(app=app, concurrency=1)
    async def double(n):
        return 2 * n

    assert double.map([1, 2]).apply().get() == [2, 4]
    assert double.chunks([(1,), (2,), (3,)], 2).group().apply().get() == [[2, 4], [6]]
