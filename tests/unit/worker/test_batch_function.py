"""One run of a batch task's function, shared out among the calls that Celery traces in turn."""

import pytest
from celery import Celery, Task
from celery.exceptions import Ignore

from celery_antflow import ConfigurationError
from celery_antflow.tasks.batch_function import SharedRun, for_one_call


@pytest.fixture
def run(closing):
    """`run(function, *calls)` traces each `(args, kwargs)` as a member, and returns the results."""
    app = closing(Celery(broker="memory://", set_as_current=False, fixups=[]))

    def run(function, *calls, bind=False, **options):
        function.__name__ = "function"
        body = for_one_call(function, is_bound=bind)
        task = app.task(bind=bind, shared=False, lazy=False, name="task", **options)(body)
        batch, results = SharedRun(task.name, calls), []
        for position, (args, kwargs) in enumerate(calls):
            with batch.member(position):
                results.append(task.apply(args, kwargs).result)
        return results

    return run


def numbers(*values):
    return [((value,), {}) for value in values]


def test_arguments_arrive_as_lists_however_each_call_passed_them(run):
    seen = []

    def function(a, b="default", *, c=None):
        seen.append((a, b, c))

    assert run(function, ((1, "x"), {}), ((), {"a": 2, "c": 3})) == [None, None]
    assert seen == [([1, 2], ["x", "default"], [None, 3])]


def test_a_call_whose_arguments_do_not_fit_fails_alone(run):
    misfit, value = run(lambda n: n, ((), {"other": 1}), ((2,), {}))
    assert isinstance(misfit, TypeError) and value == 2


@pytest.mark.parametrize(("returned", "words"), [([1], "a list of 1"), ("ab", "a str")])
def test_anything_but_one_value_for_each_call_fails_them_all(run, returned, words):
    for error in run(lambda n: returned, *numbers(1, 2)):
        assert isinstance(error, ConfigurationError)
        assert f"a batch of 2 and returned {words}" in str(error)


def test_a_first_call_that_never_reaches_the_function_is_left_out(run):
    class Picky(Task):
        def before_start(self, task_id, args, kwargs):
            if args == (1,):
                raise Ignore

    assert run(lambda n: [n] * len(n), *numbers(1, 2, 3), base=Picky)[1:] == [[2, 3], [2, 3]]


def test_a_retry_in_the_list_retries_that_call_with_its_own_arguments(run):
    seen = []

    def function(self, n):
        seen.append(n)
        return [self.retry(throw=False) if each == 2 and len(n) > 1 else each for each in n]

    assert run(function, *numbers(1, 2, 3), bind=True) == [1, 2, 3]
    assert seen == [[1, 2, 3], [2]]


def test_a_direct_call_from_the_function_is_a_batch_of_its_own(run):
    def function(self, n):
        return n if n == [0] else [each + self(0) for each in n]

    assert run(function, *numbers(1, 2), bind=True) == [1, 2]


@pytest.mark.parametrize(
    "act", [lambda task: task.retry(args=(1,)), lambda task: task.replace(task.s(1))]
)
def test_what_could_hold_for_only_one_call_is_refused(run, act):
    errors = run(lambda self, n: act(self), *numbers(1, 2), bind=True)
    assert [type(error) for error in errors] == [ConfigurationError] * 2


def test_a_function_with_unnamed_parameters_is_refused():
    with pytest.raises(ConfigurationError, match="Name every parameter"):
        for_one_call(lambda *args: None, is_bound=False)
