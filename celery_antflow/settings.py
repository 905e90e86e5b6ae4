"""The `antflow_*` settings, read from a Celery app's configuration and checked."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

from celery_antflow.errors import ConfigurationError

_CELERY_REDIS_SCHEMES = ("redis", "rediss", "redis+socket", "sentinel")
_SCHEMES = (*_CELERY_REDIS_SCHEMES, "redis+cluster", "rediss+cluster", "memory")

# Time-outs are left out on purpose: a broker's are long or absent, and would freeze a worker.
_INHERITED_TRANSPORT_OPTIONS = (
    "master_name",
    "sentinel_kwargs",
    "min_other_sentinels",
    "credential_provider",
    "socket_keepalive",
    "socket_keepalive_options",
)

# An outage of half a lease harms nothing. By default, Sentinel starts a failover once the primary
# has been silent for 30 s, and Cluster after 15 to 23 s.
_LEASES_THAT_OUTLAST_A_FAILOVER = {"sentinel": 90.0, "redis+cluster": 60.0, "rediss+cluster": 60.0}

#: Which setting names the store. "backend" means that nobody chose it as the store.
Origin = Literal["broker", "backend", "setting"]

# These names go into keys, hash tags and SCAN patterns as they are.
_PLAIN_NAME = re.compile(r"[\w.:/@-]{1,128}")


@dataclass(frozen=True, repr=False)
class Settings:
    """Every instance is valid, so `dataclasses.replace` checks a worker's flags too."""

    store_url: str
    store_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    namespace: str = "default"
    lease: float = 30.0
    max_concurrent_executions: int = 10_000
    worker_group: str = "default"
    #: None leaves it to each call's limits.
    send_to: str | None = None
    send_timeout: float = 1.0
    max_deliveries: int | None = 5
    #: Seconds for which a call that has failed for good is kept. 0 keeps none.
    keep_failed: float = 7 * 24 * 3600.0
    #: A broker that this one has replaced. Workers also run the calls that were stored for it.
    old_broker_url: str | None = None
    store_origin: Origin = field(default="setting", compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.store_url, str):
            raise ConfigurationError(
                f"antflow_store_url must be a string, not {type(self.store_url).__name__}."
            )
        if _scheme(self.store_url) not in _SCHEMES:
            raise ConfigurationError(
                f"antflow_store_url is {self.safe_url!r}, but it must start with one of "
                f"{', '.join(f'{scheme}://' for scheme in _SCHEMES)}."
            )
        _check_name("antflow_namespace", self.namespace)
        _check_name("antflow_worker_group (--worker-group)", self.worker_group)
        _check_seconds("antflow_lease", self.lease)
        _check_seconds("antflow_send_timeout", self.send_timeout)
        check_max_deliveries(self.max_deliveries, "antflow_max_deliveries")
        check_keep_failed(self.keep_failed, "antflow_keep_failed")
        if self.old_broker_url is not None and not _scheme(str(self.old_broker_url)):
            raise ConfigurationError(
                "antflow_old_broker_url must be the URL that broker_url was before it changed."
            )
        if self.send_to not in (None, "broker", "store"):
            raise ConfigurationError(
                f"antflow_send_to must be 'broker' or 'store', not {self.send_to!r}."
            )
        if type(self.max_concurrent_executions) is not int or self.max_concurrent_executions < 1:
            raise ConfigurationError(
                "antflow_max_concurrent_executions (--max-concurrent-executions) must be a whole "
                f"number, 1 or more, not {self.max_concurrent_executions!r}."
            )

    @classmethod
    def from_app(cls, app: Any) -> Settings:
        """Read the app's configuration, which loads it if it was still pending."""
        conf = app.conf
        url, inherited, origin = _find_store(conf)
        options = conf.get("antflow_store_options") or {}
        if not isinstance(options, Mapping):
            raise ConfigurationError(
                f"antflow_store_options must be a dict, not {type(options).__name__}."
            )
        given = {
            each.name: value
            for each in fields(cls)
            if not each.name.startswith("store_")
            and (value := conf.get(f"antflow_{each.name}")) is not None
        }
        # Only here does None mean something: no end.
        given["max_deliveries"] = conf.get("antflow_max_deliveries", cls.max_deliveries)
        if isinstance(url, str):
            given.setdefault("lease", _LEASES_THAT_OUTLAST_A_FAILOVER.get(_scheme(url), cls.lease))
        return cls(url, {**inherited, **options}, **given, store_origin=origin)

    @property
    def scheme(self) -> str:
        """The store URL's scheme, such as `redis+cluster`."""
        return _scheme(self.store_url)

    @property
    def server_urls(self) -> list[str]:
        """The store URL's parts: Sentinel and Cluster take several, joined by `;`."""
        return _split(self.store_url)

    @property
    def safe_url(self) -> str:
        """The store URL without its passwords, for messages."""
        return ";".join(map(_hide_passwords, self.server_urls))

    @cached_property
    def realm(self) -> str:
        """Limits of one name are one limit only where this is the same."""
        return f"{self.namespace} {self.safe_url}"

    def without_timeouts(self) -> Settings:
        """For a connection whose time-out is part of the way that it works."""
        timeouts = ("socket_timeout", "socket_connect_timeout")
        options = {name: v for name, v in self.store_options.items() if name not in timeouts}
        return replace(self, store_options=options)

    def __repr__(self) -> str:
        return (
            f"Settings(store_url={self.safe_url!r}, store_options=<{', '.join(self.store_options)}>"
            f", namespace={self.namespace!r}, lease={self.lease!r}, max_concurrent_executions="
            f"{self.max_concurrent_executions!r}, worker_group={self.worker_group!r})"
        )


def check_max_deliveries(value: object, what: str) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise ConfigurationError(
            f"{what} must be a whole number, 1 or more, or None for no end, not {value!r}."
        )


def check_keep_failed(value: Any, what: str) -> None:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise ConfigurationError(
            f"{what} must be a number of seconds, or 0 to keep no failed call, not {value!r}."
        )


def _find_store(conf: Any) -> tuple[str, dict[str, Any], Origin]:
    """Return the store's URL, and the options of the broker or backend that it belongs to."""
    url = conf.get("antflow_store_url")
    if not url and conf.get("task_always_eager"):
        return "memory://", {}, "setting"
    broker = _redis_url(conf.broker_url or conf.broker_write_url)
    if broker and (not url or url == broker):
        return broker, _broker_options(conf, _scheme(broker)), "broker"
    backend = _redis_url(conf.result_backend)
    # Such a broker is private to one process, as in Celery's own test fixtures.
    has_memory_broker = _scheme(str(conf.broker_url)) == "memory"
    if backend and (not url or url == backend):
        return backend, _backend_options(conf), "setting" if url or has_memory_broker else "backend"
    if not url and has_memory_broker:
        return "memory://", {}, "setting"
    if not url:
        raise ConfigurationError(
            "Limits are kept in Redis, and neither the broker nor the result backend is Redis. "
            "Set antflow_store_url (in Django's settings, CELERY_ANTFLOW_STORE_URL) to a URL such "
            "as 'redis://localhost:6379/0'."
        )
    return url, {}, "setting"


def _redis_url(value: object) -> str | None:
    if isinstance(value, (list, tuple)):
        value = ";".join(value)
    if not isinstance(value, str) or _scheme(value) not in _CELERY_REDIS_SCHEMES:
        return None
    # Fallback brokers are separate servers. Limits cannot follow a worker from one to the next.
    return value if _scheme(value) == "sentinel" else _split(value)[0]


def _inherit(transport_options: Mapping[str, Any] | None, tls: object) -> dict[str, Any]:
    options = {
        name: value
        for name, value in (transport_options or {}).items()
        if name in _INHERITED_TRANSPORT_OPTIONS
    }
    if tls and isinstance(tls, Mapping):
        options.update(tls, ssl=True)
    return options


def _broker_options(conf: Any, scheme: str) -> dict[str, Any]:
    options = _inherit(conf.get("broker_transport_options"), conf.get("broker_use_ssl"))
    # These fill in what the URL leaves out. Celery ignores them for a Unix socket.
    names = {"broker_user": "username", "broker_password": "password", "broker_port": "port"}
    for setting, option in names.items():
        if scheme != "redis+socket" and (value := conf.get(setting)):
            options[option] = value
    return options


def _backend_options(conf: Any) -> dict[str, Any]:
    options = _inherit(
        conf.get("result_backend_transport_options"), conf.get("redis_backend_use_ssl")
    )
    for name in ("host", "port", "db", "username", "password", "socket_keepalive"):
        if value := conf.get(f"redis_{name}"):
            options[name] = value
    if provider := conf.get("redis_backend_credential_provider"):
        options["credential_provider"] = provider
    return options


def _check_name(setting: str, value: object) -> None:
    if not isinstance(value, str) or not _PLAIN_NAME.fullmatch(value):
        raise ConfigurationError(
            f"{setting} must be 1 to 128 letters, digits or any of _ . : / @ -, not {value!r}."
        )


def _check_seconds(setting: str, value: Any) -> None:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ConfigurationError(f"{setting} must be a number of seconds above 0, not {value!r}.")


def _scheme(url: str) -> str:
    scheme, separator, _ = url.partition("://")
    return scheme.lower() if separator else ""


def _split(url: str) -> list[str]:
    # A `;` that no scheme follows is part of a password.
    return re.split(r";\s*(?=[A-Za-z+]+://)", url.strip("; "))


def _hide_passwords(url: str) -> str:
    # Not by a URL parser: a URL that is in a message is often one that does not parse.
    url = re.sub(r"(?i)([?&]\w*password=)[^&]*", r"\1***", url)
    return re.sub(r"(?s)^([\w+]+://(?:[^:@/]*:)?)?.*@", r"\1***@", url)
