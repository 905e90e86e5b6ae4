import dataclasses
import ssl
from types import SimpleNamespace

import pytest
from celery import Celery

from celery_antflow.errors import ConfigurationError
from celery_antflow.settings import Settings

# Nothing in this module connects.
REDIS = "redis://broker.invalid:6379/1"
BACKEND = "redis://backend.invalid:6379/2"
AMQP = "amqp://broker.invalid//"


def settings_of(**conf):
    app = Celery(set_as_current=False, fixups=[])
    app.conf.update(conf)
    return Settings.from_app(app)


def test_defaults():
    assert settings_of(broker_url=REDIS) == Settings(REDIS, {}, "default", 30, 10_000, "default")


@pytest.mark.parametrize(
    ("conf", "expected"),
    [
        ({"broker_url": REDIS, "result_backend": BACKEND}, REDIS),
        ({"broker_url": AMQP, "result_backend": BACKEND}, BACKEND),
        ({"broker_url": REDIS, "antflow_store_url": BACKEND}, BACKEND),
        ({"broker_read_url": BACKEND, "broker_write_url": REDIS}, REDIS),
        ({"broker_url": [REDIS, BACKEND]}, REDIS),
        ({"broker_url": f"{REDIS};{BACKEND}"}, REDIS),
        ({"broker_url": ["sentinel://a", "sentinel://b"]}, "sentinel://a;sentinel://b"),
        ({"broker_url": "redis+socket:///run/r.sock"}, "redis+socket:///run/r.sock"),
        ({"broker_url": REDIS, "task_always_eager": True}, "memory://"),
        ({"antflow_store_url": REDIS, "task_always_eager": True}, REDIS),
        ({"broker_url": "memory://"}, "memory://"),
        ({"broker_url": "memory://", "result_backend": BACKEND}, BACKEND),
    ],
)
def test_which_url_is_the_store(conf, expected):
    assert settings_of(**conf).store_url == expected


@pytest.mark.parametrize(
    ("conf", "lease"),
    [
        ({"broker_url": "sentinel://a"}, 90),
        ({"antflow_store_url": "redis+cluster://a"}, 60),
        ({"antflow_store_url": "rediss+cluster://a"}, 60),
        ({"broker_url": "sentinel://a", "antflow_store_url": REDIS}, 30),
        ({"broker_url": "sentinel://a", "antflow_lease": 30}, 30),
    ],
)
def test_the_default_lease_outlasts_the_stores_default_failover(conf, lease):
    assert settings_of(**conf).lease == lease


def test_failed_calls_are_kept_for_a_week_unless_that_is_turned_off():
    assert settings_of(broker_url=REDIS).keep_failed == 604_800
    assert settings_of(broker_url=REDIS, antflow_keep_failed=0).keep_failed == 0


def test_a_broker_from_the_environment_is_the_store(monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", REDIS)
    assert settings_of(broker_url=AMQP).store_url == REDIS


@pytest.mark.parametrize("conf", [{}, {"broker_url": AMQP, "result_backend": "rpc://"}])
def test_without_redis_the_error_names_the_setting(conf):
    with pytest.raises(ConfigurationError, match="Set antflow_store_url"):
        settings_of(**conf)


def test_settings_with_djangos_namespace():
    app = Celery(set_as_current=False, fixups=[])
    django_settings = SimpleNamespace(
        CELERY_BROKER_URL=AMQP,
        CELERY_ANTFLOW_STORE_URL=REDIS,
        CELERY_ANTFLOW_STORE_OPTIONS={"socket_timeout": 3},
        CELERY_ANTFLOW_NAMESPACE="shop",
        CELERY_ANTFLOW_LEASE=7.5,
        CELERY_ANTFLOW_MAX_CONCURRENT_EXECUTIONS=4,
        CELERY_ANTFLOW_WORKER_GROUP="eu",
    )
    app.config_from_object(django_settings, namespace="CELERY")
    assert Settings.from_app(app) == Settings(REDIS, {"socket_timeout": 3}, "shop", 7.5, 4, "eu")


def test_the_brokers_tls_and_sentinel_options_are_inherited_but_not_its_timeouts():
    settings = settings_of(
        broker_url="sentinel://a",
        broker_use_ssl={"ssl_cert_reqs": ssl.CERT_REQUIRED},
        broker_transport_options={
            "master_name": "broker",
            "sentinel_kwargs": {"password": "x"},
            "socket_timeout": 600,
            "visibility_timeout": 3600,
        },
        antflow_store_options={"master_name": "own"},
    )
    assert settings.store_options == {
        "ssl": True,
        "ssl_cert_reqs": ssl.CERT_REQUIRED,
        "master_name": "own",
        "sentinel_kwargs": {"password": "x"},
    }


def test_the_brokers_separate_credentials_are_inherited():
    conf = {"broker_user": "shop", "broker_password": "x", "broker_port": 7000}
    settings = settings_of(broker_url="redis://broker.invalid", **conf)
    assert settings.store_options == {"username": "shop", "password": "x", "port": 7000}
    assert settings_of(broker_url=REDIS, antflow_store_url=BACKEND, **conf).store_options == {}


def test_the_backends_options_are_inherited_with_its_url():
    settings = settings_of(
        broker_url=AMQP,
        broker_use_ssl={"ca_certs": "broker.pem"},
        result_backend=BACKEND,
        redis_backend_use_ssl={"ssl_ca_certs": "backend.pem"},
        redis_password="x",
    )
    assert settings.store_options == {"ssl": True, "ssl_ca_certs": "backend.pem", "password": "x"}


def test_another_server_inherits_nothing():
    conf = {"broker_url": REDIS, "broker_use_ssl": {"ssl_ca_certs": "broker.pem"}}
    assert settings_of(**conf, antflow_store_url=BACKEND).store_options == {}
    assert "ssl_ca_certs" in settings_of(**conf, antflow_store_url=REDIS).store_options


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("antflow_store_url", "postgres://db.invalid"),
        ("antflow_store_url", "redis"),
        ("antflow_store_url", 6379),
        ("antflow_store_options", "ssl"),
        ("antflow_namespace", ""),
        ("antflow_namespace", "a}b"),
        ("antflow_namespace", "a*"),
        ("antflow_namespace", "a\n"),
        ("antflow_worker_group", 1),
        ("antflow_send_to", "redis"),
        ("antflow_send_timeout", 0),
        ("antflow_old_broker_url", "old.invalid:5672"),
        ("antflow_keep_failed", -1),
        ("antflow_keep_failed", True),
        ("antflow_keep_failed", "7d"),
        ("antflow_lease", 0),
        ("antflow_lease", "30"),
        ("antflow_lease", True),
        ("antflow_lease", float("nan")),
        ("antflow_lease", float("inf")),
        ("antflow_max_concurrent_executions", 0),
        ("antflow_max_concurrent_executions", 2.5),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ConfigurationError, match=name):
        settings_of(broker_url=REDIS, **{name: value})


def test_a_bad_flag_is_refused_by_name():
    with pytest.raises(ConfigurationError, match="--max-concurrent-executions"):
        dataclasses.replace(Settings(REDIS), max_concurrent_executions=-1)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://host:1/0", "redis://host:1/0"),
        ("redis://:hush@host:1/0", "redis://:***@host:1/0"),
        ("redis://me:hush@host", "redis://me:***@host"),
        ("redis://hush@host", "redis://***@host"),
        ("redis://me:hush@/;#?hush@host", "redis://me:***@host"),
        ("redis://me:hush-password=hush@host", "redis://me:***@host"),
        ("sentinel://:hush@a;sentinel://:hush@b", "sentinel://:***@a;sentinel://:***@b"),
        ("rediss://host?ssl_password=hush&db=1", "rediss://host?ssl_password=***&db=1"),
        ("redis://host?password=hush@hush", "redis://host?password=***"),
    ],
)
def test_passwords_are_never_shown(url, shown):
    settings = Settings(url, {"password": "hush", "sentinel_kwargs": {"password": "hush"}})
    assert settings.safe_url == shown
    assert "hush" not in repr(settings)


def test_a_refused_url_does_not_show_its_password():
    with pytest.raises(ConfigurationError) as refusal:
        Settings("me:hush@host:6379")
    assert "hush" not in str(refusal.value)
