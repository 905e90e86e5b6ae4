"""A key comes out the same however the call was made."""

import enum
import uuid
from datetime import date, datetime, timezone
from decimal import Decimal
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kombu.utils import json

from celery_antflow import ConfigurationError, RateLimit, Semaphore, limited_task
from celery_antflow.limits.keys import key_text
from celery_antflow.tasks.plans import plan_for


class Tier(str, enum.Enum):
    PAID = "paid"


@pytest.fixture
def needs_of(new_app):
    """`needs_of(function, **options)(*args, **kwargs)` gives one call's needs."""
    app = new_app()

    def declare(function, **options):
        task = limited_task(app=app, name=uuid.uuid4().hex, **options)(function)
        return lambda *args, **kwargs: plan_for(task, args, kwargs, {}, "default").needs

    return declare


def deploy(tenant_id, version, env="prod"):
    pass


def bound_deploy(self, tenant_id, version, env="prod"):
    pass


async def async_deploy(tenant_id, version, *, env="prod"):
    pass


@pytest.mark.parametrize("function", [deploy, bound_deploy, async_deploy])
@pytest.mark.parametrize(
    "name",
    [
        "{tenant_id}-{env}",
        "{0}-{env}",
        lambda env, tenant_id: f"{tenant_id}-{env}",
        lambda tenant_id, **rest: f"{tenant_id}-{rest['env']}",
        lambda t, v, env: f"{t}-{env}",
        lambda *args, **kwargs: f"{args[0]}-{kwargs.get('env') or args[2]}",
    ],
)
def test_position_keyword_and_default_give_one_key(needs_of, function, name):
    needs = needs_of(function, mutex=name, bind=function is bound_deploy)
    calls = [
        needs(42, "1.0"),
        needs("42", "2.0", env="prod"),
        needs(version="1.0", tenant_id=42),
        needs(42, env="prod", version="1.0"),
    ]
    assert {need.id for (need,) in calls} == {"mutex:42-prod"}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (uuid.UUID(int=7), "00000000-0000-0000-0000-000000000007"),
        (Decimal("1.50"), "1.50"),
        (date(2030, 1, 2), "2030-01-02"),
        (datetime(2030, 1, 2, 3, tzinfo=timezone.utc), "2030-01-02T03:00:00+00:00"),
        (datetime(2030, 1, 2, 3, tzinfo=ZoneInfo("Europe/Rome")), "2030-01-02T03:00:00+01:00"),
        (Tier.PAID, "paid"),
        (b"abc", "abc"),
        ((1, "a"), '["1","a"]'),
        ({"b": 1, 2: None}, '{"2":"None","b":"1"}'),
    ],
)
def test_a_value_reads_the_same_before_and_after_a_message(needs_of, value, text):
    needs = needs_of(deploy, semaphore=Semaphore("s", 1, key="{tenant_id}"))
    forms = [value, json.loads(json.dumps(value)), text]
    assert {needs(form, 1)[0].key for form in forms} == {text}


scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.uuids(), st.datetimes()
)
values = st.recursive(
    scalars, lambda inner: st.tuples(inner, inner) | st.dictionaries(st.text(), inner, max_size=3)
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(values)
def test_any_value_that_json_carries_keeps_its_key(value):
    assert key_text(json.loads(json.dumps(value))) == key_text(value)


def test_templates_reach_into_arguments(needs_of):
    def handle(order, user, *parts, **extra):
        pass

    needs = needs_of(handle, mutex="{{{order[id]:04d}}} {user.name} {3} {region}")
    (need,) = needs({"id": 7}, SimpleNamespace(name="{x}"), "a", "b", region="eu")
    assert need.id == "mutex:{0007} {x} b eu"


def test_a_function_may_name_several_mutexes(needs_of):
    needs = needs_of(deploy, mutex=lambda tenant_id, version: [version, tenant_id])
    assert [need.id for need in needs("a", "b")] == ["mutex:a", "mutex:b"]


def test_sizes_rates_and_costs_come_from_functions(needs_of):
    def plan_size(tenant_id):
        return 10 if tenant_id == "paid" else 1

    needs = needs_of(
        deploy,
        semaphore=Semaphore("s", plan_size, key="{tenant_id}").cost(lambda version: version),
        throttle=RateLimit("r", plan_size, key=lambda tenant_id: tenant_id),
    )
    assert [(need.size, need.cost) for need in needs("paid", 3)] == [(10, 3), (10, 1)]
    assert [need.size for need in needs("free", 1)] == [1, 1]
    with pytest.raises(ConfigurationError, match=r"can never fit semaphore:s\[free\]"):
        needs("free", 3)
    with pytest.raises(ConfigurationError, match="cost of Semaphore 's' must be a whole number"):
        needs("paid", "3")


def test_metrics_get_a_bounded_family_for_every_mutex(needs_of):
    needs = needs_of(deploy, mutex=["a", "b-{env}", lambda version: version])
    assert [need.family for need in needs(1, "c")] == ["mutex:a", "mutex:b-{env}", "mutex:*"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mutex": "{tenant_id[id]}"}, ConfigurationError, "cannot fill in"),
        ({"mutex": "{version}"}, ConfigurationError, "cannot fill in.*version"),
        ({"mutex": lambda tenant_id: 1 / 0}, ZeroDivisionError, "division"),
        ({"mutex": lambda tenant_id: None}, ConfigurationError, "needs a name"),
        ({"mutex": lambda tenant_id: object()}, ConfigurationError, "memory address"),
        ({"mutex": lambda tenant_id: "é" * 513}, ConfigurationError, "1,026 bytes"),
        ({"semaphore": Semaphore("s", 1, key=lambda: None)}, ConfigurationError, "as None"),
    ],
)
def test_a_key_that_cannot_be_computed_raises(needs_of, options, error, message):
    with pytest.raises(error, match=message):
        needs_of(deploy, **options)(42)


@pytest.mark.parametrize(
    "name",
    [
        lambda self, tenant_id, version: tenant_id,
        lambda self, *args, **kwargs: args[0],
        lambda version, tenat_id, env: version,
    ],
)
def test_a_function_is_never_given_one_argument_under_anothers_name(needs_of, name):
    with pytest.raises(ConfigurationError, match="would be given the task's 'tenant_id'"):
        needs_of(bound_deploy, bind=True, mutex=name)


@pytest.mark.parametrize("template", ["{tenant_id.id}", "{tenant_id[id]}"])
def test_a_model_and_the_dict_that_it_travels_as_give_one_key(needs_of, template):
    needs = needs_of(deploy, mutex=template)
    assert needs(SimpleNamespace(id=7), 1) == needs({"id": 7}, 1)
    assert needs({"id": 7}, 1)[0].id == "mutex:7"


def test_a_tuple_is_not_taken_for_one_mutex(needs_of):
    with pytest.raises(ConfigurationError, match="or a list for several"):
        needs_of(deploy, mutex=lambda tenant_id, version: (tenant_id, version))("a", "b")
