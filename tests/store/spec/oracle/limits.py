"""No limit is exceeded, and nothing starts under a pause."""

from tests.store.spec.oracle.ledger import require

ROUNDING = 1e-3


def take_permits(ledger, account, node, grant):
    for need in account.call.needs:
        limit = need.id_on(node)
        require(need.family not in ledger.paused, "pause", f"{account.id} started under {limit}")
        slot = None if need.per else grant["slots"][limit]
        if limit in account.permits:
            is_same = account.permits[limit][1] in (slot, None)
            require(is_same, "slot", f"{account.id} changed its slot")
            continue
        use, size = ledger.use(need, node) + need.cost, ledger.size(need)
        rule = "rate" if need.per else "limit"
        # It may have had these units since before an operator made the limit smaller.
        is_kept = account.may_hold and not need.per and need.family in ledger.resized
        evidence = f"{account.id} took {limit} to {use:g} of {size}"
        require(is_kept or use <= size + ROUNDING, rule, evidence)
        if need.per:
            ledger.charge(need)
            continue
        taken = [holder.permits[limit][1] for holder in ledger.holders(limit)]
        require(slot not in taken, "slot", f"{account.id} got slot {slot} of {limit}, in use")
        account.permits[limit] = need.cost, slot
