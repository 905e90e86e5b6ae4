"""When a call was first sent, by which "latest" and "replace" tell an older call from a newer."""

from __future__ import annotations

import re

#: On a retry: the delivery id of the call's first attempt.
FIRST_HEADER = "antflow_first"

# Microseconds, the sending process, and a random part. See `send.headers.delivery_id`.
_DELIVERY_ID = re.compile(r"([0-9]{16})-([0-9a-f]{8})-[0-9a-f]+")


def stamp_in(delivery_id: object) -> tuple[str, str] | None:
    """Return when a message was sent and by which process, if its delivery id says so."""
    found = _DELIVERY_ID.fullmatch(str(delivery_id))
    return (found[1], found[2]) if found else None
