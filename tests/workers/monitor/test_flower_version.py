import flower
import pytest

from celery_antflow import ConfigurationError
from celery_antflow.monitor.flower import add_pages


def test_a_flower_that_checks_no_xsrf_tokens_gets_no_controls(monkeypatch):
    monkeypatch.setattr(flower, "VERSION", (2, 1, 0))
    with pytest.raises(ConfigurationError, match=r"Flower 2\.2 or later"):
        add_pages()
    assert not any("controls" in str(handler) for handler in flower.urls.handlers)
