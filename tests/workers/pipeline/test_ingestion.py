"""The recipe of docs/ingestion.md, under uvicorn, with a mock of the embeddings service."""

import json
import sys
from http.client import HTTPConnection

from tests.harness import Process, free_port, latch, wait_until
from tests.workers.pipeline.mock import json_server


def test_the_recipe(make_site, closing, monkeypatch, tmp_path):
    batches = []

    def embeddings(body):
        batches.append(body["input"])
        if body["input"][0].startswith("large"):
            latch("large").wait()
        return 200, {"data": [{"embedding": [len(text)]} for text in body["input"]]}

    monkeypatch.setenv("EMBEDDINGS_URL", closing(json_server(embeddings)))
    site, port = make_site("ingestion"), free_port()
    command = [sys.executable, "-m", "uvicorn", "tests.apps.ingestion:api", "--port", port]
    server = closing(Process(command, tmp_path / "log", env=site.env()))
    site.start_worker(pool="asyncio", concurrency=100)
    server.wait_for_log("Uvicorn running")

    def ask(path, documents=None):
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        body, headers = documents and json.dumps(documents), {"Content-Type": "application/json"}
        connection.request("POST" if documents else "GET", path, body, headers)
        with connection.getresponse() as response:
            return json.load(response)

    def upload(tenant, documents):
        return f"/{tenant}/uploads/{ask(f'/{tenant}/uploads', documents)['upload']}"

    # Small documents share requests, and unchanged ones need none.
    small = [{"id": f"d{n}", "text": "x" * (n + 1)} for n in range(20)]
    assert ask(f"{upload('a', small)}/result") == {each["id"]: "ok" for each in small}
    assert sum(map(len, batches)) == 20 and len(batches) < 20
    assert site.spans("saved", id="d4").order("vectors") == [[[5]]]
    batches.clear()
    again = upload("a", [small[0], {"id": "d1", "text": "changed"}])
    ask(f"{again}/result")
    assert ask(again) == {"done": True, "unchanged": 1, "embedded": 1, "chunks": 1}
    assert batches == [["changed"]]
    assert ask(again.replace("/a/", "/b/")) == {"detail": "Not Found"}

    # One tenant has filled the embedding stage. Another's document is saved before its backlog.
    large = upload("a", [{"id": "large", "text": ("large" * 199 + " ") * 600}])
    wait_until(lambda: ask(large)["chunks"] == 600)
    newer, other = upload("a", [{"id": "large", "text": "newer"}]), upload("b", small[:1])
    wait_until(lambda: ask(other)["chunks"] == 1)
    latch("large").open()
    assert ask(f"{newer}/result") == {"large": "ok"}
    saves = site.spans("saved")[-3:]
    assert [(each.tenant, len(each.vectors)) for each in saves] == [("b", 1), ("a", 600), ("a", 1)]
    site.assert_no_leaks()
