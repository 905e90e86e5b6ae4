"""Two ways to run `celery antflow`."""

import itertools

from celery.bin.base import CLIContext
from click.testing import CliRunner

from celery_antflow.monitor.cli import antflow
from tests.harness import Process

_numbers = itertools.count()


def run_in_process(app, *arguments):
    context = CLIContext(app, no_color=True, workdir=None)
    return CliRunner().invoke(antflow, arguments, obj=context, catch_exceptions=False)


def start(site, *arguments):
    """Start `celery -A <app> ...` beside the test. Use it in a `with`."""
    log = site.directory / f"command-{next(_numbers)}.log"
    return Process(site.celery_command(*arguments), log, env=site.env(), cwd=site.directory)
