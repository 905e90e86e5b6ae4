"""The `async def` pipeline of docs/pipelines.md, on the asyncio pool and the stand-in."""

import asyncio
import json
import shutil
import sys
from http.client import HTTPConnection

from tests.harness import Process, free_port
from tests.workers.example.shop import EXAMPLE


def test_it_reaches_its_limits_and_is_never_refused(make_site, closing, tmp_path, monkeypatch):
    port = free_port()
    # Slow calls keep it under the stand-in's rate, which this short example has no limit for.
    flags = f"--port={port}", "--upload-seconds=0.3", "--call-seconds=0.4", "--create-seconds=0.4"
    command = [sys.executable, "-m", "stand_in", *flags, "--batch-seconds=3"]
    closing(Process(command, tmp_path / "log", cwd=EXAMPLE)).wait_for_log("is ready")
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{port}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "stand-in")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    site = make_site("async_batches")
    site.start_workers(2, pool="asyncio", concurrency=1000)
    sample = EXAMPLE / "batches/samples/reviews.jsonl"
    paths = [str(shutil.copy(sample, tmp_path / f"{n}.jsonl")) for n in range(12)]
    names = dict(vars(site.tasks))
    exec(compile(site.tasks.USE, site.tasks.PAGE, "exec"), names)

    results = asyncio.run(names["answer"](paths))

    [failure] = [result for result in results if not result.is_success]
    assert "ended as failed" in str(failure.error)
    assert sum(r.is_success and r.value["answers"].startswith("file-") for r in results) == 11
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/counts")
    counts = json.load(connection.getresponse())
    connection.close()
    assert (counts["refused"], counts["peaks"]) == ({}, {"upload": 2, "batch": 5})
    site.assert_no_leaks()
