"""A program that was written against a release finds all that it used."""

import pytest

from tests.harness import Site
from tests.harness.release import RELEASES, use_release
from tests.workers.upgrade import surface

#: One of each kind, to show that the description has not gone blind.
KNOWN_FACTS = {
    "name control.set_limit",
    "name Run.retry_failed",
    "name testing.Antflow.advance",
    "ConfigurationError is a ValueError",
    "RateLimit takes per in position 2",
    "Stage takes queue_capacity=",
    "Pipeline.run has the default progress=False",
    "task option wait_timeout",
    "task option call_rate_burst",
    "setting antflow_worker_group",
    "celery worker --max-concurrent-executions VALUE",
    "celery antflow cancel --terminate",
    "celery antflow list --state snoozed",
    "remote control max_concurrent_executions",
    "task tests.apps.upgrade.upload",
    "limit has longest_wait",
    "permit has token",
    "metric antflow_limit_waiting has the label namespace",
    "Flower route /limits",
}

#: The first argument can be a task's id too now. `run_id=` works as before.
RENAMED = {"control.retry_failed takes run_id in position 0"}


@pytest.fixture(scope="module", params=RELEASES)
def surfaces(request):
    with Site("upgrade") as site:
        use_release(site, request.param)
        old = site.call(surface.describe, str(site.release), released=True)
        # Describing a release leaves its format in the store.
        site.redis.client.flushall()
        new = site.call(surface.describe, str(site.release))
    assert (old["code"], new["code"]) == ("old", "new")
    return old, new


def test_every_name_argument_setting_flag_and_route_is_still_there(surfaces):
    old, new = (set(each["facts"]) for each in surfaces)
    assert KNOWN_FACTS - old == set()
    assert sorted(old - new - RENAMED) == []


def test_no_function_requires_an_argument_that_it_did_not(surfaces):
    old, new = (each["required"] for each in surfaces)
    assert old["Semaphore"] == ["name", "size"]
    added = {name: set(new.get(name, ())) - set(arguments) for name, arguments in old.items()}
    assert {name: arguments for name, arguments in added.items() if arguments} == {}
