"""Who goes first: under a key, in a line, among `fair` keys, and among a worker's queues.

Calls with different needs or queues may pass each other, so a line's order is judged between calls
that are alike in both.
"""

from tests.store.spec.oracle.ledger import Violation

#: A share or a queue may be this many starts ahead: one at each end of the wait that is measured.
SLACK = 2


def note_start(ledger, account, worker, token):
    """`worker` is None for a hold."""
    for earlier_token, rule, evidence in account.overtakers:
        if earlier_token < token:
            raise Violation(rule, evidence)
    account.overtakers.clear()
    account.passed_by.clear()
    for waiter in ledger.waiting():
        if waiter is not account and (rule := _broken_rule(ledger, waiter, account, worker)):
            waiter.overtakers.append((token, rule, f"{account.id} started before {waiter.id}"))


def _broken_rule(ledger, waiter, starter, worker):
    if rule := _key_rule(waiter.call, starter.call):
        return rule
    # A seat is for a call that has been passed over, and a call that comes back goes first.
    is_exempt = worker is None or worker.had_seats or starter.is_back or starter.is_vague
    if waiter.is_vague or waiter.arrives_by > ledger.moment() or worker is None:
        return None
    if _hogs_worker(waiter, starter, worker) and not is_exempt:
        return "queues take turns"
    if waiter.call.fair == starter.call.fair:
        waiter.passed_by["own share"] += 1
    if is_exempt or not _are_alike(ledger, waiter, starter):
        return None
    return _line_rule(ledger, waiter, starter)


def _key_rule(waiter, starter):
    if starter.supersedes(waiter):
        return "old work after new"
    ordered = [{need.id for need in call.needs if need.ordered} for call in (waiter, starter)]
    if waiter.number < starter.number and ordered[0] & ordered[1]:
        if waiter.retry:
            return "a retry keeps its key"
        # A unique or debounced call that sleeps first asks for its key only when it wakes.
        if not (waiter.merge and (waiter.delay or waiter.debounce)):
            return "order of a key"
    return None


def _are_alike(ledger, waiter, starter):
    one, other = waiter.call, starter.call
    if (one.queue, one.conflict, one.upstream) != (other.queue, other.conflict, other.upstream):
        return False
    if one.batch or other.batch:
        # A batch that a new size no longer fits falls apart, and its calls gather again.
        is_resized = any(need.summed and need.family in ledger.resized for need in one.needs)
        is_fresh = not (waiter.starts or starter.starts or is_resized)
        return one.batch_key == other.batch_key and is_fresh
    if bool(waiter.permits) != bool(starter.permits) or len(one.needs) != len(other.needs):
        return False
    return all(
        (mine.id, mine.key, mine.ordered) == (theirs.id, theirs.key, theirs.ordered)
        # A cost above an operator's size waits aside.
        and (mine.cost <= theirs.cost or mine.family not in ledger.resized)
        for mine, theirs in zip(one.needs, other.needs, strict=True)
    )


def _line_rule(ledger, waiter, starter):
    needs = waiter.call.needs
    if any(need.ordered for need in needs) or waiter.priority > starter.priority:
        return None
    came_first = waiter.arrives_by < starter.arrives_from
    if waiter.priority < starter.priority:
        # Nothing is gained by taking back fewer units than the more urgent call lacks.
        is_kept = any(
            mine.key or mine.place or mine.cost > theirs.cost
            for mine, theirs in zip(needs, starter.call.needs, strict=True)
        )
        return "priority" if came_first or not is_kept else None
    if waiter.call.fair == starter.call.fair:
        if came_first or (waiter.is_back and not starter.starts and not needs):
            return "a woken call takes a new turn" if starter.starts else "arrival"
        return None
    return "fair turns" if _exceeds_share(ledger, waiter, starter) else None


def _exceeds_share(ledger, waiter, starter):
    mine, theirs = waiter.call.fair, starter.call.fair
    # Calls without `fair` take turns only from when the first call with it comes.
    if theirs is None and starter.arrives_from < waiter.arrives_by:
        return False
    waiter.passed_by[theirs] += 1
    # Each call of the waiter's share that has gone, or may go, before it uses up one round.
    rounds = waiter.passed_by["own share"] + sum(
        other.call.fair == mine and other.arrives_from <= waiter.arrives_by
        for other in ledger.waiting()
    )
    weights = [fair[1] if fair else 1 for fair in (mine, theirs)]
    # The turns of each line come one after another, and what is never taken back stays given.
    lines = 1 + len(waiter.call.needs)
    kept = sum(need.size for need in waiter.call.needs if need.key or need.place)
    return waiter.passed_by[theirs] > (rounds + lines) * weights[1] / weights[0] + SLACK + kept


def _hogs_worker(waiter, starter, worker):
    """Whether one queue has had the worker too often in a row, while another had a ready call."""
    if waiter.call.needs or waiter.call.batch or waiter.call.queue not in worker.queues:
        return False
    if starter.call.queue == waiter.call.queue:
        for queue in worker.queues:
            del waiter.passed_by[worker.name, queue]
        return False
    # A batch is one start for all its calls. An idle worker may have been woken for the waiter.
    if starter.call.batch or waiter.call.queue in worker.idle_elsewhere:
        return False
    waiter.passed_by[worker.name, starter.call.queue] += 1
    return waiter.passed_by[worker.name, starter.call.queue] > SLACK
