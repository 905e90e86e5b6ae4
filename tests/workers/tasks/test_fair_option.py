"""`fair=`: how a call's key and weight come from its arguments, and what is refused."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from celery import Celery

from celery_antflow import ConfigurationError, Fair, control, limited_task
from celery_antflow.limits.fairness import Share
from celery_antflow.tasks.plans import plan_for
from tests.harness import wait_until
from tests.harness.pages import examples


def export_with(fair, **options):
    app = Celery(set_as_current=False, fixups=[])

    @limited_task(app=app, shared=False, fair=fair, **options)
    def export(tenant, seats=2):
        return tenant

    return export


def share_of(task, *args, **kwargs):
    return plan_for(task, args, kwargs, {}, "default").share


@pytest.mark.parametrize(
    ("fair", "share"),
    [
        (Fair("{tenant}"), Share("7", 1)),
        (Fair("reports", weight=0.5), Share("reports", 0.5)),
        (Fair("shop-{tenant}", weight="{seats}"), Share("shop-7", 2)),
        (Fair(lambda tenant: tenant, weight=lambda seats: Decimal(seats * 3)), Share("7", 6)),
    ],
)
def test_keys_and_weights_are_written_like_the_name_of_a_mutex(fair, share):
    task = export_with(fair)
    assert share_of(task, 7) == share_of(task, tenant="7", seats=2) == share


def test_fair_sends_to_the_store_unless_the_task_says_otherwise():
    assert export_with(Fair("{tenant}")).antflow_declaration.send_to == "store"
    by_broker = export_with(Fair("{tenant}"), send_to="broker").antflow_declaration
    assert (by_broker.send_to, by_broker.has_needs) == ("broker", True)


@pytest.mark.parametrize("weight", [0, -1, 10_001, float("nan"), True, None, "heavy"])
def test_a_weight_that_cannot_work_is_refused_at_import_or_for_that_call(weight):
    with pytest.raises(ConfigurationError, match=r"weight of Fair must be a number from 0\.001"):
        Fair("{tenant}", weight)
    task = export_with(Fair("{tenant}", weight=lambda seats: seats))
    with pytest.raises(ConfigurationError, match="weight of Fair on export must be a number"):
        share_of(task, "acme", weight)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: export_with("{tenant}"), "fair of export must be a Fair"),
        (lambda: export_with(Fair("")), "key of Fair must be text"),
        (lambda: export_with(Fair("{customer}")), "no such argument"),
        (lambda: export_with(Fair("{tenant}", weight="{plan}")), "no such argument"),
        (lambda: share_of(export_with(Fair(lambda tenant: None)), 1), "came out as None"),
        (lambda: share_of(export_with(Fair("{tenant}")), "x" * 2000), "2,000 bytes long"),
    ],
)
def test_mistakes_are_named(declare, message):
    with pytest.raises(ConfigurationError, match=message):
        declare()


def test_a_direct_call_and_an_eager_one_just_run(antflow):
    task = export_with(Fair("{tenant}"))
    assert task("acme") == task.apply(["acme"]).get() == "acme"


def test_eager_calls_of_several_threads_take_turns_at_a_mutex(antflow):
    app, order = Celery(set_as_current=False, fixups=[]), []

    @limited_task(app=app, shared=False, mutex="m", fair=Fair("{tenant}"))
    def export(tenant):
        order.append(tenant)

    with ThreadPoolExecutor(4) as threads, antflow.hold("m"):
        for count, tenant in enumerate("aaab", 1):
            threads.submit(export.apply, [tenant])
            wait_until(lambda count=count: control.limits(app=app)[0].waiting == count)
    assert "".join(order) == "abaa"


def test_the_pages_example_runs(new_app):
    new_app()
    names = {"__name__": "fairness_page"}
    exec(examples("docs/fairness.md")[0], names)
    assert names["export"].apply(["acme", "paid", 7]).get() == "acme/7.csv"
