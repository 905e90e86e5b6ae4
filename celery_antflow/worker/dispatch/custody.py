"""The calls that this worker has, from their grant until the store has heard that they left.

The store can lose them, or take them back from a worker that was cut off. The worker then
*reclaims* them, so that each is counted while it runs, and is not forgotten if it must run again.
It does no I/O.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import cast

from celery_antflow.permit import Permit
from celery_antflow.store.protocol import MOST_BYTES_IN_A_BATCH, MOST_IN_A_BATCH, Grant, Leave
from celery_antflow.worker.execution.claim import Claim

# The batch has the permits, and its members share them.
_FROM_BATCH = ("slots", "slot", "exclusive", "awaited")


class Custody:
    def __init__(self) -> None:
        self._claims: dict[str, Claim] = {}
        #: Those of the claims that the store does not count as this worker's.
        self._uncounted: dict[str, Claim] = {}

    @property
    def must_reclaim(self) -> bool:
        return bool(self._uncounted)

    @property
    def tokens(self) -> dict[str, str]:
        return {call_id: claim.grant["token"] for call_id, claim in self._claims.items()}

    def take(
        self, grant: Grant, permit_for: Callable[[Grant], Permit], messages: Mapping[str, bytes]
    ) -> Claim:
        """`messages` are those of the calls that the same exchange entered, by id."""
        claim = Claim(grant, permit_for(grant))
        for member in grant.get("members", ()):
            shared = {name: value for name, value in grant.items() if name in _FROM_BATCH}
            claim.members.append(self.take(cast("Grant", member | shared), permit_for, messages))
            claim.members[-1].batch = claim
        if not claim.members:
            claim.message = grant["message"] if "message" in grant else messages[grant["id"]]
        if earlier := self._forget(grant["id"]):
            earlier.permit.taken_back = True
        self._claims[grant["id"]] = claim
        return claim

    def on_leaves_answered(self, leaves: Iterable[Leave]) -> list[Leave]:
        """Return those that came too early, and must be sent again after their calls' reclaim."""
        too_early = []
        for leave in leaves:
            claim = self._claims.get(leave["id"])
            if claim is None or claim.grant["token"] != leave["token"]:
                continue
            if leave["id"] in self._uncounted:
                too_early.append(leave)
            else:
                self._forget(leave["id"])
        return too_early

    def on_data_loss(self, call_ids: Iterable[str]) -> None:
        """The store has forgotten that it granted these calls, and perhaps the calls too."""
        for call_id in call_ids:
            claim = self._claims.get(call_id)
            if claim is None:
                continue
            claim.permit.taken_back = True
            # A batch's members are counted singly. A call with a fate holds nothing.
            if "members" in claim.grant or "fate" in claim.grant:
                self._forget(call_id)
            else:
                self._uncounted[call_id] = claim

    def on_lease_reaped(self, running_on: Collection[Claim]) -> None:
        """The store has requeued or failed every call, which is right for all that have stopped."""
        self._claims = {
            call_id: claim
            for call_id, claim in self._claims.items()
            if claim in running_on or call_id in self._uncounted
        }
        self._uncounted = dict(self._claims)

    def next_to_reclaim(self) -> list[Claim]:
        claims: list[Claim] = []
        size = 0
        for claim in self._uncounted.values():
            if len(claims) >= MOST_IN_A_BATCH or size >= MOST_BYTES_IN_A_BATCH:
                break
            claims.append(claim)
            size += len(claim.message)
        return claims

    def on_reclaims_answered(self, asked: Iterable[Claim], reclaimed: Collection[str]) -> None:
        for claim in asked:
            call_id = claim.grant["id"]
            if self._uncounted.pop(call_id, None) and call_id not in reclaimed:
                self._forget(call_id)

    def _forget(self, call_id: str) -> Claim | None:
        self._uncounted.pop(call_id, None)
        return self._claims.pop(call_id, None)
