"""The `tasks.py` and the `web.py` of docs/ingestion.md, with a database for them."""

import os

from tests.harness import make_app, mark
from tests.harness.apps import current_directory
from tests.harness.pages import examples

PAGE = "docs/ingestion.md"
TASKS, WEB = examples(PAGE)

assert os.environ["EMBEDDINGS_URL"].startswith("http://127.0.0.1:")

app = make_app()


class Index:
    def digest(self, tenant, document_id):
        path = current_directory() / f"{tenant}-{document_id}"
        return path.read_text() if path.exists() else None

    def replace(self, tenant, document_id, digest, chunks):
        (current_directory() / f"{tenant}-{document_id}").write_text(digest)
        mark("saved", tenant=tenant, id=document_id, vectors=[each["vector"] for each in chunks])


index = Index()

exec(compile(TASKS, PAGE, "exec"))
exec(compile(WEB.replace("from tasks import ingest\n", ""), PAGE, "exec"))
