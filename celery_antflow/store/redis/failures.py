"""Says what went wrong with the store, what to do about it, and whether waiting can help."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import redis
from redis import exceptions

from celery_antflow.errors import StoreUnavailable
from celery_antflow.settings import Settings
from celery_antflow.store.redis.primary import PrimaryNotFound

STORE_ERRORS = (redis.RedisError, OSError)

# redis-py moves some error codes from the text into the class; which ones depends on its version.
_CODES = (
    (exceptions.OutOfMemoryError, "OOM"),
    (exceptions.ReadOnlyError, "READONLY"),
    (exceptions.BusyLoadingError, "LOADING"),
    (exceptions.NoPermissionError, "NOPERM"),
    (exceptions.AuthenticationError, "WRONGPASS"),
    (exceptions.MovedError, "MOVED"),
    (exceptions.AskError, "ASK"),
    (exceptions.TryAgainError, "TRYAGAIN"),
    (exceptions.ClusterDownError, "CLUSTERDOWN"),
)


class _Cause(NamedTuple):
    pattern: str
    problem: str
    fix: str
    transient: bool = True


# The first match wins. Redis 6 wraps a script's error in other text, so codes are not anchored.
_CAUSES = (
    _Cause(
        r"^WRONGPASS\b",
        "refused the user name or password",
        "Correct them in antflow_store_url (Sentinels' own go in the option sentinel_kwargs).",
        transient=False,
    ),
    _Cause(
        r"(?i)\bNOPERM\b|ACL failure|user executing the script|unknown command .eval",
        "forbids a command or key that limits need",
        "Let this user run Lua scripts (+@scripting) and use the keys antflow:*. "
        "docs/production.md has the whole ACL rule.",
        transient=False,
    ),
    _Cause(
        r"accessing undeclared key",
        "does not let a script choose its own keys",
        "Dragonfly needs --default_lua_flags=allow-undeclared-keys, and is not tested with this "
        "package. Redis and Valkey are.",
        transient=False,
    ),
    _Cause(
        r"CERTIFICATE_VERIFY_FAILED",
        "has a TLS certificate that cannot be verified",
        "Name its authority with ssl_ca_certs, in the URL or in antflow_store_options. The store "
        "verifies certificates by default, which Celery does not do for a rediss:// broker without "
        "TLS options; ssl_cert_reqs='none' turns that off.",
        transient=False,
    ),
    _Cause(
        r"cluster support disabled",
        "is not a Cluster",
        "Use redis:// in antflow_store_url.",
        transient=False,
    ),
    _Cause(
        r"(?i)unknown command .sentinel",
        "is not a Sentinel",
        "Give the Sentinels' ports in antflow_store_url, or use redis://.",
        transient=False,
    ),
    _Cause(
        r"DB index is out of range|SELECT is not allowed",
        "has no such database",
        "Correct the number in antflow_store_url.",
        transient=False,
    ),
    _Cause(
        r"\bOOM\b",
        "is full",
        "Raise its maxmemory, or drop waiting calls with `celery antflow purge`.",
    ),
    _Cause(
        r"\b(READONLY|UNBLOCKED|MASTERDOWN)\b",
        "is a read-only replica",
        "Unless a failover is under way, point antflow_store_url at the primary.",
    ),
    _Cause(r"\bLOADING\b", "is still loading its data", "It will answer when it has finished."),
    _Cause(
        r"\bMISCONF\b",
        "refuses writes because it cannot save to disk",
        "Free its disk or mend its permissions; its log has the details.",
    ),
    _Cause(
        r"\bNOREPLICAS\b",
        "refuses writes because too few replicas are connected",
        "Bring a replica back, or lower min-replicas-to-write.",
    ),
    _Cause(
        r"\bBUSY\b",
        "is busy with a long script",
        "Wait for it. One that has written nothing yet can be ended with FUNCTION KILL or SCRIPT "
        "KILL, whichever Redis names here.",
    ),
    _Cause(
        r"\bCLUSTERDOWN\b",
        "is a Cluster that is down",
        "Unless a failover is under way, check its nodes with `redis-cli --cluster check`.",
    ),
    _Cause(
        r"^(MOVED|ASK|TRYAGAIN)\b|non local key",
        "keeps this namespace on another Cluster node, or is moving it there",
        "Use redis+cluster:// in antflow_store_url, and let any resharding finish.",
    ),
    _Cause(
        r"max number of clients",
        "has too many clients",
        "Raise its maxclients.",
    ),
)


def error_text(error: BaseException) -> str:
    """Return the error as the server sent it, with its code in front."""
    code = next((f"{code} " for kind, code in _CODES if isinstance(error, kind)), "")
    return f"{code}{error}"


def explain(error: BaseException, settings: Settings) -> StoreUnavailable:
    """Turn one of `STORE_ERRORS` into the error that users see."""
    cause = _find_cause(error)
    # Redis echoes the arguments of a command that it does not know, and those of AUTH are secret.
    detail = str(error).partition(", with args beginning")[0].rstrip(". ") or type(error).__name__
    return StoreUnavailable(
        f"The store at {settings.safe_url} {cause.problem} ({detail}). {cause.fix}", cause.transient
    )


def is_transient(error: BaseException) -> bool:
    """Return whether waiting can help."""
    return _find_cause(error).transient


def _find_cause(error: BaseException) -> _Cause:
    text = error_text(error)
    if isinstance(error, PrimaryNotFound) and "CERTIFICATE_VERIFY_FAILED" not in text:
        return _Cause(
            "",
            "has no primary that can be found",
            "Unless a failover is under way, check the servers in antflow_store_url and, for "
            "Sentinel, the option master_name.",
        )
    for cause in _CAUSES:
        if re.search(cause.pattern, text):
            return cause
    if isinstance(error, (redis.TimeoutError, TimeoutError)):
        return _Cause(
            "",
            "did not answer in time",
            "Check its load and the network, and that the URL has rediss:// if it expects TLS.",
        )
    if isinstance(error, (redis.ConnectionError, redis.InvalidResponse, OSError)):
        return _Cause(
            "", "cannot be reached", "Check that Redis runs there, or set antflow_store_url."
        )
    return _Cause(
        "",
        "refused a command",
        "Check that it is Redis 6.2 or later, and that nothing else writes the keys antflow:*.",
        transient=False,
    )


def eviction_warning(client: redis.Redis) -> str | None:
    """Return a warning if the server may drop our keys when its memory runs out."""
    try:
        memory: Any = client.info("memory")
    except redis.ResponseError:
        # An ACL may forbid INFO, and limits work without it.
        return None
    policy = memory.get("maxmemory_policy", "noeviction")
    # The other policies drop only keys that expire, and no call or permit is in such a key.
    if not memory.get("maxmemory") or not policy.startswith("allkeys"):
        return None
    return (
        f"The store's maxmemory-policy is {policy}. When it is full, Redis may drop any key, so "
        "waiting calls can be lost and limits exceeded. Set maxmemory-policy to noeviction."
    )
