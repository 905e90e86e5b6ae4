"""Brings a namespace from the format of an older release to today's.

This folder has all that knows an older format. The script `migrate` does the work in short steps.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

from celery_antflow.errors import StoreUnavailable, StoreUpgrading
from celery_antflow.settings import Settings

logger = logging.getLogger("celery_antflow")

#: Runs a script with this input, and returns its reply.
Call = Callable[[str, Mapping[str, Any]], Any]


def migrate(call: Call, broker: str | None = None) -> bool:
    """Migrate the namespace unless an older process is alive, and return whether it is done.

    `broker` is a worker's route for its whole broker. Any other process migrates only a namespace
    that has no calls or runs.
    """
    arguments = {"broker": broker} if broker else {}
    steps = 0
    while not (reply := call("migrate", arguments)):
        if steps == 0:
            logger.warning("Migrating the store's data to the format of this release.")
        steps += 1
    return "done" in reply


def format_error(found: str, current: int, settings: Settings) -> StoreUnavailable:
    """Return the error for a namespace whose format is `found`, or is being changed."""
    where = f"The store at {settings.safe_url} keeps namespace {settings.namespace!r}"
    if found == "migrating":
        return StoreUpgrading(f"{where} in a format that a worker is migrating right now.")
    if found == "1":
        return StoreUpgrading(
            f"{where} in the format of an older release. This process waits for the older "
            "workers and their `with` blocks to stop. A worker of this release then migrates it."
        )
    return StoreUnavailable(
        f"{where} in format {found}, and this release reads format {current}. Upgrade "
        "celery-antflow, or use another antflow_namespace.",
        transient=False,
    )
