"""Sends the same files through the pipeline and through a plain chain, and compares the two."""

import dataclasses
import json
import os
import statistics
import time
import uuid
from collections.abc import Callable
from http.client import HTTPConnection
from typing import Any

from django.conf import settings
from rich.console import Console

from batches.jobs import create_jobs, start_run
from batches.jsonl import RequestFile, read_requests
from batches.models import Job
from demo import chain, look
from demo.processes import Processes
from stand_in.meter import AT_ONCE, PER_SECOND

FILES = 24

CODE = """\
Pipeline(stages=[
    Stage("upload", workers=2, tasks=[upload]),
    Stage("submit_and_poll", workers=500, tasks=[submit, poll],
          pull=True, call_concurrency=5),
    Stage("download", workers=2, tasks=[download]),
])"""

Counts = dict[str, Any]

ROWS: dict[str, Callable[[Counts], object]] = {
    "Calls made": lambda counts: counts["calls"],
    "Calls refused with 429": lambda counts: sum(counts["refused"].values()),
    "Longest that an uploaded file went unwatched": lambda c: f"{max(c['unwatched']):.1f} s",
    "The median of that": lambda counts: f"{statistics.median(counts['unwatched']):.1f} s",
    "Batches submitted twice": lambda counts: counts["submitted_twice"],
    "Files answered (it fails some on purpose)": lambda c: f"{c['succeeded']} of {c['files']}",
    "Time for all": lambda counts: f"{counts['seconds']:.1f} s",
}


def play(console: Console, processes: Processes) -> None:
    look.introduce(
        console,
        "2. A pipeline on the OpenAI Batch API",
        f"{FILES} files go to a local stand-in for the service. It answers 429 to more than\n"
        f"{AT_ONCE['upload']} uploads or {AT_ONCE['batch']} batch calls at once, "
        f"or {PER_SECOND} calls a second.",
        CODE,
    )
    piped = _measure(_through_pipeline)
    console.print("\nNow the same files and steps as a plain Celery chain, which retries on 429.")
    with console.status("") as spinner:
        chained = _measure(lambda files: _through_chains(files, processes, spinner.update))

    table = look.figures("As the stand-in saw it", "Pipeline", "Plain chain")
    for label, figure in ROWS.items():
        table.add_row(label, f"[bold]{figure(piped)}", str(figure(chained)))
    console.print("", table, sep="\n")


def _measure(run: Callable[[list[RequestFile]], int]) -> Counts:
    sample = read_requests("", (settings.BASE_DIR / "batches/samples/reviews.jsonl").read_bytes())
    files = [dataclasses.replace(sample, name=f"reviews-{n + 1}.jsonl") for n in range(FILES)]
    _ask_stand_in("POST", "/reset")
    began = time.monotonic()
    succeeded = run(files)
    outcome = {"succeeded": succeeded, "seconds": time.monotonic() - began}
    return _ask_stand_in("GET", "/counts") | outcome


def _through_pipeline(files: list[RequestFile]) -> int:
    return sum(result.is_success for result in start_run(files).results(progress=True))


def _through_chains(
    files: list[RequestFile], processes: Processes, show: Callable[[str], None]
) -> int:
    job_ids = create_jobs(files, uuid.uuid4())
    results = [chain.send(job_id) for job_id in job_ids]
    while (ended := sum(result.ready() for result in results)) < len(results):
        processes.check()
        refused = sum(_ask_stand_in("GET", "/counts")["refused"].values())
        show(f"{ended} of {len(results)} ended; [red]{refused} calls refused with 429")
        time.sleep(0.2)
    # These jobs belong to no run, so the site would list them as a run that Redis has lost.
    Job.objects.filter(id__in=job_ids).delete()
    return sum(result.successful() for result in results)


def _ask_stand_in(method: str, path: str) -> Counts:
    connection = HTTPConnection("127.0.0.1", int(os.environ["SHOP_STAND_IN_PORT"]), timeout=30)
    try:
        connection.request(method, path)
        return dict(json.load(connection.getresponse()))
    finally:
        connection.close()
