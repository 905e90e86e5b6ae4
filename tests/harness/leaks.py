"""Finds keys that should not be in an idle store."""

import contextlib
import re

# Each pattern is for the start of a key's name, after its namespace and format. `meta` says which
# format the store has, so it alone has none.
_KEPT_FOR_EVER = re.compile(r"overrides$")
# These have no expiry of Redis's. The store's upkeep deletes them when their time is up.
_KEPT_FOR_A_TIME = re.compile(
    r"antflow:.*\}:meta$|brokers$|memory|tombstones|failed|buckets|shares|limit:rate:|idle-runs|run[:-]"
)
_KEPT_BY_LEASES = re.compile(r"(leases|children)$|(lease|inbox|workers|listeners|comparers):")


def leaked_keys(settings, *, leases_held):
    """Return the namespace's keys that never expire and that nobody has a reason to keep."""
    # Imported here, because workers on the released code load the harness and lack these modules.
    from celery_antflow.store.overview import catch_up
    from celery_antflow.store.store import Store

    with contextlib.closing(Store(settings, timeout=10)) as store:
        catch_up(store)
        found = store.client.scan_iter(f"antflow:{{{settings.namespace}}}:*", count=1000)
        keys = [
            key.decode(errors="backslashreplace") for key in found if store.client.pttl(key) == -1
        ]
        prefix = store.key("")
    kept = [_KEPT_FOR_EVER, _KEPT_FOR_A_TIME, *([_KEPT_BY_LEASES] if leases_held else [])]
    return sorted(key for key in keys if not any(it.match(key.removeprefix(prefix)) for it in kept))
