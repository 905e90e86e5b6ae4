import uuid

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_list_or_404, redirect, render

from batches.jobs import create_jobs
from batches.jsonl import BadFileError, read_requests
from batches.models import Job
from batches.tasks import pipeline
from celery_antflow import AntflowError, StoreUnavailable


def start(request: HttpRequest) -> HttpResponse:
    """Take JSONL files and start a run, which goes on without this process."""
    if request.method != "POST":
        return render(request, "batches/start.html")
    files, errors = [], []
    for upload in request.FILES.getlist("files"):
        try:
            files.append(read_requests(upload.name, upload.read()))
        except BadFileError as error:
            errors.append(str(error))
    if errors or not files:
        context = {"errors": errors or ["Choose one or more files."]}
        return render(request, "batches/start.html", context, status=400)
    run_id = uuid.uuid4()
    pipeline.submit(create_jobs(files, run_id), run_id=str(run_id))
    return redirect("run", run_id)


def progress(request: HttpRequest, run_id: uuid.UUID) -> HttpResponse:
    """Show each stage's counts, and each file's state."""
    jobs = get_list_or_404(Job, run_id=run_id)
    try:
        run = pipeline.attach(str(run_id))
    except StoreUnavailable:
        raise
    except AntflowError:
        raise Http404("A finished run is kept for result_expires.") from None
    stats = run.stats()
    errors = {failure.item: failure.error for failure in run.failures()}
    context = {
        "stats": stats,
        "ended": stats.succeeded + stats.failed + stats.cancelled,
        "rows": [(job, errors.get(str(job.id))) for job in jobs],
        "is_busy": not stats.is_done,
    }
    return render(request, "batches/progress.html", context)
