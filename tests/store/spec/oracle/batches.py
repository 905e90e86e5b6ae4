"""A batch is of calls that are alike, takes one permit of each limit, and fills before it runs."""

from dataclasses import replace

from tests.store.spec.oracle.ledger import Account, require


def holder_for(ledger, batch_id, members):
    """Return the account that has the batch's permits. Like a hold, it has no queue."""
    first, names = members[0].call, " ".join(member.id for member in members)
    size, max_wait = first.batch
    is_alike = all(member.call.batch_key == first.batch_key for member in members)
    require(is_alike and len(members) <= size, "batch", f"{names} may not share one")
    has_waited = any(each.starts or each.due + max_wait <= ledger.now for each in members)
    # A batch closes early where a further call would make it outgrow a limit, and stays due though
    # calls leave it.
    may_close = any(need.summed for need in first.needs) or first.batch_key in ledger.thinned
    require(len(members) == size or has_waited or may_close, "batch", f"{names} ran too early")
    needs = tuple(
        replace(
            need,
            cost=sum(each.call.needs[n].cost for each in members) if need.summed else need.cost,
        )
        for n, need in enumerate(first.needs)
    )
    return Account(
        replace(
            first, id=batch_id, task_id="", queue=None, needs=needs, batch=None, acks_late=False
        ),
        0,
    )


def is_gathered(ledger, account):
    """Whether the batch of a waiting call must have stopped waiting for more."""
    size, max_wait = account.call.batch
    if account.arrives_by[0] + max_wait < ledger.now:
        return True
    fresh = [each for each in _companions(ledger, account) if not each.starts]
    fresh = [
        each for each in fresh if each.arrives_by[0] < ledger.now and each.call.timeout is None
    ]
    is_first = all(account.arrives_by <= each.arrives_from for each in fresh)
    return is_first and account in fresh and sum(not each.fates for each in fresh) >= size


def heaviest_needs(ledger, account):
    """Return the most that the batch of a waiting call may ask for."""
    companions = _companions(ledger, account)

    def heaviest(n, need):
        costs = [each.call.needs[n].cost for each in companions]
        return max(need.cost, min(sum(costs), ledger.size(need)) if need.summed else max(costs))

    return [replace(need, cost=heaviest(n, need)) for n, need in enumerate(account.call.needs)]


def _companions(ledger, account):
    return [each for each in ledger.waiting() if each.call.batch_key == account.call.batch_key]
