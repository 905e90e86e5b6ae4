import dataclasses

import pytest

from celery_antflow import ConfigurationError, control
from celery_antflow.limits.needs import Need
from celery_antflow.monitor.queries import holders_of
from celery_antflow.store.records import need_record
from tests.workers.monitor.parking import mutex, semaphore


def task_ids(calls):
    return "".join(call.task_id for call in calls)


@pytest.fixture
def crowd(gate):
    """a and e run, bcd and fg wait in two lines, h has no worker, and s snoozes."""
    gate.enter("s", mutex("asleep"), slots=1)
    gate.leave("s", "snooze", delay=3_600_000)
    gate.enter("abcd", mutex("z"), slots=1)
    gate.enter("efg", semaphore("db", 1), slots=1)
    gate.enter("h", mutex("elsewhere"), queue="gpu")


@pytest.mark.usefixtures("crowd")
@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, "aebcdfghs"),
        ({"state": "running"}, "ae"),
        ({"state": "pending"}, "bcdfgh"),
        ({"state": "snoozed"}, "s"),
        ({"limit": "mutex:z"}, "abcd"),
        ({"limit": "mutex:z", "state": "pending"}, "bcd"),
        ({"limit": "mutex:asleep"}, "s"),
        ({"limit": "mutex:unused"}, ""),
    ],
)
def test_every_page_of_calls_is_a_slice_of_the_whole_list(app, filters, expected):
    for offset in range(len(expected) + 2):
        page = control.list(**filters, offset=offset, count=3, app=app)
        assert task_ids(page) == expected[offset : offset + 3]


def test_a_line_with_calls_of_several_queues_is_listed_in_its_order(app, gate):
    control.pause("mutex:m", app=app)
    for task_id, queue in zip("abcdefg", "xyzyxxz", strict=True):
        gate.enter(task_id, mutex("m"), queue=queue)
    assert [call.position for call in control.list("mutex:m", app=app)] == [1, 2, 3, 4, 5, 6, 7]
    assert task_ids(control.list("mutex:m", offset=2, count=3, app=app)) == "cde"


def test_a_batch_is_listed_with_its_calls(app, gate):
    gate.enter("ab", mutex("m"), batch={"tag": "t", "size": 3, "max_wait": 3_600_000})
    calls = {call.task_id: call for call in control.list(app=app)}
    assert set(calls) == {"a", "b", None} and calls[None].members == 2
    assert calls["a"].message.startswith("Gathering a batch until") and not calls["a"].has_started


@pytest.mark.usefixtures("crowd")
def test_limits_come_longest_wait_first_and_idle_ones_last(app, gate):
    gate.enter("r", Need("rate", "api", 10, per=3600, cost=4), slots=1)
    control.pause("mutex:idle", app=app)
    control.set_limit("semaphore:db", 1, app=app)
    listed = control.limits(app=app)
    expected = [
        ("mutex:z", 1, 1, 3),
        ("semaphore:db", 1, 1, 2),
        ("mutex:asleep", 1, 1, 0),
        ("mutex:elsewhere", 1, 1, 0),
        ("mutex:idle", None, 0, 0),
        ("rate:api", 10, pytest.approx(4, abs=0.2), 0),
    ]
    assert [(it.id, it.size, it.used, it.waiting) for it in listed] == expected
    assert listed[0].longest_wait >= listed[1].longest_wait
    assert listed[2].longest_wait is None
    for offset in range(8):
        page = control.limits(offset=offset, count=2, app=app)
        assert [it.id for it in page] == [it.id for it in listed[offset : offset + 2]]


def test_every_page_is_a_slice_of_the_whole_list_when_there_are_many_lines(app, gate):
    lengths = {f"k{n:03}": 1 + n % 3 for n in range(120)}
    calls = {f"{key}-{n}": key for key, length in lengths.items() for n in range(length + 1)}
    gate.enter_each({task_id: [mutex(key)] for task_id, key in calls.items()}, slots=2)
    gate.leave("k000-0", "snooze", delay=3_600_000)
    control.cancel("k002-3", app=app)
    lengths["k002"] -= 1
    whole = [call.task_id for call in control.list(count=1000, app=app)]
    assert sorted(whole) == sorted(calls)
    longest_first = sorted(lengths, key=lambda key: -lengths[key])
    waiters = [f"{key}-{n + 1}" for key in longest_first for n in range(lengths[key])]
    assert whole[1 : 1 + len(waiters)] == waiters
    assert whole[-2:] == ["k002-3", "k000-0"]
    for offset in [*range(0, len(whole), 7), len(whole) - 1, len(whole) + 1]:
        page = control.list(offset=offset, count=3, app=app)
        assert [call.task_id for call in page] == whole[offset : offset + 3]


@pytest.mark.parametrize("spread", ["one key", "a key each", "a key each, and no worker"])
def test_the_work_for_any_page_does_not_grow_with_the_backlog(app, gate, spread):
    def park(numbers):
        for start in numbers[::250]:
            gate.enter_each(
                {
                    f"{n}": [semaphore("tenant", 1, "acme" if spread == "one key" else str(n))]
                    for n in range(start, start + 250)
                }
            )

    def commands_for_pages(total):
        before = gate.store.client.info("stats")["total_commands_processed"]
        for offset in (0, total // 2, total - 50):
            assert len(control.list(offset=offset, count=51, app=app)) >= 50
            control.limits(offset=offset, count=51, app=app)
        assert control.list(state="running", app=app) == []
        assert control.why("100", app=app).calls[0].state == "pending"
        return gate.store.client.info("stats")["total_commands_processed"] - before

    if "no worker" not in spread:
        control.pause("semaphore:tenant", app=app)
    park(range(500))
    few = commands_for_pages(500)
    park(range(500, 5000))
    assert commands_for_pages(5000) <= few * 1.1


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"limit": "deploy-prod"}, "such as mutex:deploy-prod"),
        ({"limit": "mutex:\udcff"}, "not valid Unicode"),
        ({"state": "waiting"}, "pending, running, snoozed or failed"),
        ({"offset": -1}, "0 or more"),
    ],
)
def test_bad_filters_are_refused(app, arguments, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        control.list(**arguments, app=app)


@pytest.mark.usefixtures("crowd")
def test_a_waiter_is_not_taken_for_a_holder_that_has_just_left(app):
    limit = next(limit for limit in control.limits(app=app) if limit.id == "mutex:z")
    assert task_ids(holders_of(dataclasses.replace(limit, holders=2), 5, app)) == "a"


@pytest.mark.parametrize("urgent", [False, True])
def test_a_process_that_waits_is_listed_once_and_hides_no_other_call(app, gate, urgent):
    gate.enter("a", mutex("m"), slots=1)
    gate.enter("b", mutex("n"), batch={"tag": "t", "size": 2, "max_wait": 3_600_000})
    call = {"id": "w", "task_id": "w", "name": "direct", "hold": True, "urgent": urgent}
    call["needs"] = [need_record(mutex("m"))]
    gate.store.call("hold", {"lease": "p", "open": {"id": "p", "ttl": 600_000}, "call": call})
    listed = [call.task_id or "batch" for call in control.list(app=app)]
    assert sorted(listed) == ["a", "b", "batch", "w"]
    assert len(control.list(offset=3, app=app)) == 1
