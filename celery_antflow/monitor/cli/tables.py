"""Calls, limits, runs and explanations as lines of text."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence

from celery_antflow.monitor import formatting
from celery_antflow.monitor.cli.output import table
from celery_antflow.monitor.queues import QueueStatus
from celery_antflow.monitor.views import CallStatus, LimitStatus
from celery_antflow.monitor.why import Explanation, Holding
from celery_antflow.pipeline.results import RunStats


def calls(rows: Sequence[CallStatus]) -> list[str]:
    has_arguments = any(map(formatting.arguments, rows))
    return table(
        ("TASK ID", "NAME", "STATE", "FOR", "PLACE", "MESSAGE", "ARGUMENTS" * has_arguments),
        (
            (
                call.task_id or "-",
                call.name,
                call.state,
                formatting.duration(call.elapsed),
                call.position or "-",
                call.message,
                formatting.arguments(call),
            )
            for call in rows
        ),
    )


def limits(rows: Iterable[LimitStatus]) -> list[str]:
    return table(
        ("LIMIT", "SIZE", "USED", "WAITING", "LONGEST WAIT", "NOTES"),
        (
            (
                limit.id,
                formatting.size(limit),
                formatting.number(limit.used),
                formatting.number(limit.waiting),
                formatting.duration(limit.longest_wait),
                formatting.notes(limit),
            )
            for limit in rows
        ),
    )


def queues(rows: Iterable[QueueStatus]) -> list[str]:
    return table(
        ("QUEUE", "READY", "LONGEST WAIT", "NOTES"),
        (
            (
                queue.queue,
                formatting.number(queue.ready),
                formatting.duration(queue.longest_wait),
                "no worker consumes it" if queue.unstaffed else "",
            )
            for queue in rows
        ),
    )


def runs(rows: Iterable[RunStats]) -> list[str]:
    def lines(run: RunStats) -> Iterator[tuple[object, ...]]:
        head: tuple[object, ...] = (run.id, run.pipeline, formatting.progress(run))
        if run.is_done:
            yield (*head, "-", "-", "-", "-", "")
            return
        for name, stage in run.stages.items():
            skipped = f"{stage.skipped:,} skipped" if stage.skipped else None
            notes = "; ".join(filter(None, [skipped, stage.message]))
            yield (*head, name, stage.waiting, stage.running, stage.snoozed, notes)
            head = ("", "", "")

    return table(
        ("RUN ID", "PIPELINE", "ITEMS", "STAGE", "WAITING", "RUNNING", "SNOOZED", "NOTES"),
        (line for run in rows for line in lines(run)),
    )


def explanation(found: Explanation) -> list[str]:
    paragraphs = [calls(found.calls)] if found.calls else []
    paragraphs += map(_holding, found.limits)
    if found.blocks:
        paragraphs.append(["Holders that wait inside their task:", *_indented(calls(found.blocks))])
    paragraphs.append(list(_advice(found)))
    return [line for lines in paragraphs if lines for line in ("", *lines)][1:]


def _holding(holding: Holding) -> list[str]:
    limit = holding.limit
    facts = f"{formatting.usage(limit)} used"
    if limit.declared is None:
        facts = "not in use"
    elif limit.waiting:
        facts += f", {limit.waiting:,} waiting, longest {formatting.duration(limit.longest_wait)}"
    lines = ["; ".join(filter(None, [f"{limit.id}: {facts}", formatting.notes(limit)]))]
    if holding.holders:
        lines += _indented(
            table(
                ("HOLDER", "NAME", "STATE", "SINCE", "FOR", "MESSAGE"),
                (
                    (
                        holder.task_id or "-",
                        holder.name,
                        holder.state,
                        formatting.moment(holder.since),
                        formatting.duration(holder.elapsed),
                        holder.message,
                    )
                    for holder in holding.holders
                ),
            )
        )
    if (hidden := limit.holders - len(holding.holders)) > 0:
        lines.append(f"  and {hidden:,} more")
    return lines


def _advice(found: Explanation) -> Iterator[str]:
    for call in found.calls:
        if call.fair_key is not None and call.position:
            yield f"It takes turns under the key {call.fair_key!r}, at weight {call.fair_weight:g}."
        if call.kept_until and call.task_id:
            yield f"It is kept until {formatting.moment(call.kept_until)}."
            yield f"To send it again: antflow retry-failed {shlex.quote(call.task_id)}"
        if call.oversize:
            yield "Calls that fit go first, until that size is raised, is reset or runs out."
    if found.cycle:
        cycle = " -> ".join((*found.cycle, found.cycle[0]))
        yield f"Holders wait for one another: {cycle}. If none moves, cancel one of them."
    holders = [holder for holding in found.limits for holder in holding.holders]
    for queue in sorted({call.queue or "" for call in (*found.calls, *holders) if call.unstaffed}):
        yield f"No worker of the call's group consumes queue {queue}. Start one."
        yield "If the broker was replaced since, give the workers antflow_old_broker_url."
    for limit in (holding.limit for holding in found.limits if holding.limit.paused):
        names = dict.fromkeys((limit.id, limit.family))
        yield "To lift the pause: " + " or ".join(f"antflow resume {shlex.quote(n)}" for n in names)
    if any(call.lost_since for call in (*found.calls, *holders)):
        yield "Any running worker takes back the permits of a lost call. Start one."
    if any(it.state == "running" and it.task_id and not it.lost_since for it in holders):
        yield "To end a stuck holder: antflow cancel --terminate HOLDER"


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
