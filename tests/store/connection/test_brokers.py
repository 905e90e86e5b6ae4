"""Brokers that differ only by host have marks of their own, and one broker has one mark."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery

from celery_antflow import apps
from celery_antflow.errors import StoreUnavailable
from celery_antflow.send.brokers import broker_mark, marks_to_serve, plain_mark
from tests.harness import Proxy


@pytest.fixture
def store(make_redis):
    return make_redis()


@pytest.fixture
def app_at(store, request):
    def app_at(broker, **conf):
        app = Celery(broker=broker.url, set_as_current=False, fixups=[])
        app.conf.update({"antflow_store_url": store.url, **conf})
        request.addfinalizer(lambda: apps.forget(app))
        return app

    return app_at


@pytest.mark.parametrize("prefix", ["", "shop:"])
def test_the_first_broker_keeps_the_plain_mark_under_all_its_names(
    app_at, make_redis, closing, prefix
):
    first, second = make_redis(), make_redis()
    names = [first, second, closing(Proxy(first)), closing(Proxy(second))]
    options = {"broker_transport_options": {"global_keyprefix": prefix}}
    marks = [broker_mark(app_at(name, **options)) for name in names]
    assert marks[0] == plain_mark(app_at(first, **options).connection_for_read()) != marks[1]
    assert marks[2:] == marks[:2]


def test_newcomers_that_come_together_agree(app_at, make_redis, closing):
    brokers = [make_redis(), make_redis()]
    newcomers = [app_at(closing(Proxy(broker))) for broker in brokers * 4]
    with ThreadPoolExecutor(8) as threads:
        marks = list(threads.map(broker_mark, newcomers))
    assert marks == marks[:2] * 4 and marks[0] != marks[1]


def test_marks_outlast_the_loss_of_either_servers_data(app_at, make_redis, store, closing):
    first, second = make_redis(), make_redis()
    marks = [broker_mark(app_at(first)), broker_mark(app_at(second))]
    store.client.flushall()
    assert [broker_mark(app_at(second)), broker_mark(app_at(first))] == marks[::-1]
    first.client.flushall()
    assert marks_to_serve(app_at(first)) == marks[:1]
    assert broker_mark(app_at(closing(Proxy(first)))) == marks[0]


def test_a_broker_that_was_first_on_another_store_is_still_told_apart(app_at, make_redis):
    production, staging = make_redis(), make_redis()
    broker_mark(app_at(staging, antflow_store_url=staging.url))
    assert broker_mark(app_at(production)) != broker_mark(app_at(staging))


def test_a_broker_that_is_away_matters_only_at_a_new_address(app_at, make_redis):
    known, unknown = make_redis(), make_redis()
    mark = broker_mark(app_at(known))
    known.kill(), unknown.kill()
    assert broker_mark(app_at(known)) == mark
    with pytest.raises(StoreUnavailable, match="Cannot tell whether"):
        broker_mark(app_at(unknown))


def test_a_full_store_does_not_keep_a_worker_from_its_calls(app_at, make_redis, store):
    app = app_at(make_redis())
    store.client.config_set("maxmemory", 1)
    assert marks_to_serve(app) == [plain_mark(app.connection_for_read())]
