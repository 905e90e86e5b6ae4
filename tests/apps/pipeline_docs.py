"""The `tasks.py` of docs/pipelines.md, with a remote service for it."""

from tests.harness import latch, make_app
from tests.harness.pages import examples

PAGE = "docs/pipelines.md"
# The first two blocks are for the asyncio pool, and tests/apps/async_batches.py runs them.
DEFINITIONS, *USES = examples(PAGE)[2:]

app = make_app()


class Api:
    """A job is done at its second look."""

    poll_seconds = 0.01

    def upload(self, path):
        if path in ("absent.jsonl", "late.jsonl") and not latch(path).is_open:
            raise FileNotFoundError(path)
        return path

    def make_available(self, path):
        latch(path).open()

    def create_job(self, file_id):
        return file_id

    def output_of(self, job_id):
        looked = latch(f"looked-{job_id}")
        was_looked_at = looked.is_open
        looked.open()
        return f"output of {job_id}" if was_looked_at else None


api = Api()


@app.task
def read_version(document):
    return document["version"]


@app.task
def pages_of(document):
    return document.split()


@app.task
def read_page(page):
    return page.upper()


@app.task
def bind(texts):
    return " ".join(texts)


exec(compile(DEFINITIONS, PAGE, "exec"))
