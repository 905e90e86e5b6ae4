import uuid
from collections.abc import Sequence
from pathlib import PurePath

from django.conf import settings
from django.core.exceptions import TooManyFilesSent
from django.db.models import Count, Min
from django.http import FileResponse, Http404, HttpRequest, HttpResponse
from django.shortcuts import get_list_or_404, get_object_or_404, redirect, render
from django.views import defaults

from batches.jobs import start_run
from batches.jsonl import BadFileError, read_requests
from batches.models import Job
from batches.reports import RunReport, read_run
from celery_antflow import StoreUnavailable
from shop.forms import OrderForm

MOST_RUNS = 20


def runs(request: HttpRequest) -> HttpResponse:
    """List the latest runs, and take JSONL files for another."""
    if request.method != "POST":
        return _runs_page(request)
    form = OrderForm(request.POST)
    if not form.is_valid():
        return _runs_page(request, ["The form was damaged. Choose the files again."], status=400)
    files, errors = [], []
    for upload in request.FILES.getlist("files"):
        try:
            files.append(read_requests(upload.name or "A file", upload.read()))
        except BadFileError as error:
            errors.append(str(error))
    if errors or not files:
        return _runs_page(request, errors or ["Choose one or more files."], status=400)
    try:
        return redirect("run", start_run(files, form.cleaned_data["token"]).id)
    except StoreUnavailable:
        message = "Redis cannot be reached. Try again later."
        return _runs_page(request, [message], status=503, is_redis_away=True)


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    """Django refuses too many files before any view runs, with a page that gives no reason."""
    if not isinstance(exception, TooManyFilesSent):
        return defaults.bad_request(request, exception)
    message = f"That is too many files. Choose at most {settings.DATA_UPLOAD_MAX_NUMBER_FILES}."
    return _runs_page(request, [message], status=400)


def _runs_page(
    request: HttpRequest, errors: Sequence[str] = (), status: int = 200, is_redis_away: bool = False
) -> HttpResponse:
    by_run = Job.objects.values("run_id").annotate(files=Count("id"), started=Min("created_at"))
    rows = []
    for run in by_run.order_by("-started")[:MOST_RUNS]:
        report = None
        try:
            if not is_redis_away:
                report = read_run(run["run_id"])
        except StoreUnavailable:
            is_redis_away = True
        rows.append((run, report))
    context = {"form": OrderForm(), "errors": errors, "rows": rows, "is_redis_away": is_redis_away}
    return render(request, "batches/runs.html", context, status=status)


def progress(request: HttpRequest, run_id: uuid.UUID) -> HttpResponse:
    """Show each stage's counts, and each file's state and answers."""
    try:
        report, is_redis_away = read_run(run_id, with_results=True), False
    except StoreUnavailable:
        report, is_redis_away = RunReport(), True
    # Read after the run, so that a file which has ended there has ended here too.
    jobs = get_list_or_404(Job, run_id=run_id)
    context = {
        "run_id": run_id,
        "report": report,
        "rows": [(job, report.describe(job)) for job in jobs],
        "is_redis_away": is_redis_away,
    }
    return render(request, "batches/progress.html", context)


def download(request: HttpRequest, job_id: uuid.UUID, kind: str) -> FileResponse:
    """Send a file's answers, or the errors of its failed requests."""
    job = get_object_or_404(Job, id=job_id)
    if kind not in job.downloads:
        raise Http404(f"This file has no {kind}.")
    return FileResponse(
        job.path(kind).open("rb"),
        as_attachment=True,
        filename=f"{PurePath(job.name).stem}-{kind}.jsonl",
        content_type="application/jsonl",
    )
