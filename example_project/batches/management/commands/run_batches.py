from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError

from batches.jobs import start_run
from batches.jsonl import BadFileError, read_requests
from batches.models import Job
from celery_antflow import StoreUnavailable


class Command(BaseCommand):
    help = "Send JSONL files through the Batch API, and print where their answers are."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("paths", nargs="+", type=Path, metavar="FILE")

    def handle(self, *, paths: list[Path], **options: Any) -> None:
        try:
            files = [read_requests(str(path), path.read_bytes()) for path in paths]
            run = start_run(files)
        except (BadFileError, OSError, StoreUnavailable) as error:
            raise CommandError(f"Nothing was started. {error}") from None
        try:
            results = run.results(progress=True)
        except KeyboardInterrupt:
            raise CommandError(
                f"The run goes on. To stop it: celery -A shop antflow cancel {run.id}"
            ) from None
        for path, result in zip(paths, results, strict=True):
            job = Job.objects.get(id=result.item)
            outcome = f"{job.summary}; see {job.folder}" if result.is_success else result.error
            self.stdout.write(f"{path}: {outcome}")
        if failed := sum(not result.is_success for result in results):
            raise CommandError(f"{failed} of {len(results)} files failed.")
