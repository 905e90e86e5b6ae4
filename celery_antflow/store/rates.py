"""Looks at what a rate has admitted, or corrects it, without waiting for it."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Sequence

from celery_antflow.limits import charges
from celery_antflow.limits.needs import Need
from celery_antflow.store.records import need_record
from celery_antflow.store.store import Store


def has_capacity(store: Store, needs: Iterable[Need]) -> bool:
    return bool(store.run("take_rates", {"needs": list(map(need_record, needs)), "look": True}))


def spend_at_once(store: Store, needs: Sequence[Need]) -> bool:
    """Charge all the rates if they have room now. On False the caller must join their lines."""
    # A refund needs the token only to find its charge in a strict window.
    is_strict = any(need.burst is None for need in needs)
    arguments = {"needs": list(map(need_record, needs)), "token": is_strict}
    token = store.try_quickly("take_rates", arguments)
    if token and is_strict:
        charges.in_store.note(needs, int(token))
    return bool(token)


def adjust(store: Store, need: Need, amount: float, charged: int | None = None) -> None:
    """`charged` is the token of the permit that paid the charge which a refund corrects."""
    arguments = {"need": need_record(need), "amount": amount, "id": uuid.uuid4().hex}
    store.call_twice(
        "adjust_rate", {**arguments, "charged": str(charged)} if charged else arguments
    )


def backoff(store: Store, need: Need, seconds: float) -> None:
    store.call_twice("adjust_rate", {"need": need_record(need), "backoff": seconds * 1000})
