"""An adaptive rate as users declare it, back off from it, and see it."""

import pickle

import pytest
from prometheus_client import CollectorRegistry

from celery_antflow import ConfigurationError, RateLimit, control, limited_task, rate_limit
from celery_antflow.monitor.collector import StoreCollector
from tests.workers.monitor.commands import run_in_process


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"adaptive": "yes"}, "True or False"),
        ({"min_rate": 1}, "Add adaptive=True"),
        ({"adaptive": True, "min_rate": 0}, "min_rate"),
        ({"adaptive": True, "min_rate": 201}, "above its rate"),
        ({"adaptive": True, "scope": "process"}, "Drop scope='process'"),
    ],
)
def test_a_bad_declaration_is_refused(options, words):
    with pytest.raises(ConfigurationError, match=words):
        RateLimit("api", 200, **options)


def test_only_an_adaptive_rate_may_leave_out_the_seconds():
    with pytest.raises(ConfigurationError, match="needs the seconds"):
        RateLimit("api", 200).backoff()


def test_a_pickle_and_a_key_keep_it_adaptive():
    limit = RateLimit("api", 200, adaptive=True, min_rate=5)
    assert pickle.loads(pickle.dumps(limit)).key("acme").cost(2).fixed_need().min_rate == 5


def test_limits_and_the_metrics_show_the_current_rate(app):
    api = RateLimit("api", 200, per=60, adaptive=True)

    @limited_task(app=app, throttle=api)
    def refused():
        api.backoff()

    with rate_limit(api):
        assert [limit.current_rate for limit in control.limits()] == [200]
    refused.delay().get()
    assert [(it.size, it.current_rate, it.min_rate) for it in control.limits()] == [(200, 120, 2)]
    assert "adaptive, now 120" in run_in_process(app, "limits").stdout
    registry = CollectorRegistry()
    registry.register(StoreCollector(app))
    namespace = app.conf.antflow_namespace
    labels = {"namespace": namespace, "antflow_namespace": namespace, "limit": "rate:api"}
    assert registry.get_sample_value("antflow_limit_current_rate", labels) == 120
