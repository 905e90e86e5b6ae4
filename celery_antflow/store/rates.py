"""Looks at a rate's bucket, or corrects it, without waiting for it."""

from __future__ import annotations

import uuid
from collections.abc import Iterable

from celery_antflow.limits.needs import Need
from celery_antflow.store.records import need_record
from celery_antflow.store.store import Store


def has_capacity(store: Store, needs: Iterable[Need]) -> bool:
    return bool(store.run("take_rates", {"needs": list(map(need_record, needs)), "look": True}))


def spend_at_once(store: Store, needs: Iterable[Need]) -> bool:
    """Charge all the rates if they have room now. On False the caller must join their lines."""
    return bool(store.try_quickly("take_rates", {"needs": list(map(need_record, needs))}))


def adjust(store: Store, need: Need, amount: float, charged: int | None = None) -> None:
    """`charged` is the token of the permit that paid the charge which a refund corrects."""
    arguments = {"need": need_record(need), "amount": amount, "id": uuid.uuid4().hex}
    store.call_twice(
        "adjust_rate", {**arguments, "charged": str(charged)} if charged else arguments
    )


def backoff(store: Store, need: Need, seconds: float) -> None:
    store.call_twice("adjust_rate", {"need": need_record(need), "backoff": seconds * 1000})
