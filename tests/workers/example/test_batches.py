"""The example's pipeline on real workers, judged by the stand-in's own counts."""

import json

import pytest

from tests.harness import wait_until
from tests.workers.example.shop import Shop


def requests(*contents):
    """A file with one request for each content. The stand-in refuses one whose content is empty."""
    bodies = [{"model": "gpt-4o-mini", "messages": [{"content": c}] if c else []} for c in contents]
    head = {"method": "POST", "url": "/v1/chat/completions"}
    lines = [json.dumps({**head, "custom_id": f"r{n}", "body": b}) for n, b in enumerate(bodies)]
    return "\n".join(lines).encode()


def saved(shop, page, kind):
    [job] = shop.call("rows", "batches.Job", run_id=page.split("/")[-2])
    path = shop.directory / f"batches/{job['id']}/{kind}.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return sorted(json.loads(line)["custom_id"] for line in lines)


class TestOnTwoWorkers:
    @pytest.fixture(scope="class")
    @classmethod
    def running_shop(cls):
        flags = "--upload-seconds=0.1", "--call-seconds=0.25", "--batch-seconds=1"
        with Shop(*flags, OPENAI_POLL_SECONDS=0.1) as shop:
            shop.start_workers(2, concurrency=5)
            yield shop

    @pytest.fixture
    def shop(self, running_shop):
        running_shop.stand_in("/reset", "POST")
        return running_shop

    def test_two_runs_at_once_reach_the_services_limits_and_get_no_429(self, shop):
        pages = [shop.call("start_run", 10) for _ in range(2)]

        errors = [error for page in pages for error in shop.call("outcomes", page) if error]

        counts = shop.stand_in()
        assert counts["refused"] == {}
        assert (counts["peaks"]["upload"], counts["peaks"]["batch"]) == (2, 5)
        assert (counts["files"], counts["batches"], counts["submitted_twice"]) == (20, 20, 0)
        assert len(errors) == 2
        assert all("fails one batch in 10" in error for error in errors)
        assert len(list(shop.directory.glob("batches/*/output.jsonl"))) >= 18
        assert all("Finished" in shop.call("page", page) for page in pages)

    def test_when_others_use_up_the_rate_only_calls_under_way_are_refused(self, shop):
        page = shop.call("start_run", 9)
        wait_until(lambda: shop.stand_in()["batches"] >= 4)

        shop.stand_in("/busy?seconds=4", "POST")

        assert shop.call("outcomes", page) == [None] * 9
        counts = shop.stand_in()
        assert list(counts["refused"]) == ["busy"]
        # Creating batches backs off apart from the other calls, so each kind can meet it once.
        assert counts["refused"]["busy"] <= 2 + 5 + 2 + 5
        assert (counts["batches"], counts["submitted_twice"]) == (9, 0)

    def test_a_file_with_refused_requests_says_how_many(self, shop):
        page = shop.call("start_run", 1, requests("Hello", *[""] * 9))

        assert shop.call("outcomes", page) == [None]
        assert "Partly answered: the service refused 9 of 10 requests" in shop.call("page", page)
        assert (saved(shop, page, "output"), len(saved(shop, page, "errors"))) == (["r0"], 9)

    def test_an_expired_batch_keeps_its_answers_and_a_retry_sends_only_the_rest(self, shop):
        shop.stand_in("/expire?after=2", "POST")
        page = shop.call("start_run", 1, requests(*"abcde"))

        assert shop.call("outcomes", page) == ["Batch expired: 2 of 5 requests were answered."]
        assert "Failed: Batch expired: 2 of 5" in shop.call("page", page)
        assert saved(shop, page, "output") == ["r0", "r1"]

        assert shop.call("retry_failed", page) == 1

        assert shop.call("outcomes", page) == [None]
        assert saved(shop, page, "output") == ["r0", "r1", "r2", "r3", "r4"]
        assert saved(shop, page, "errors") == []
        assert "<td>Answered</td>" in shop.call("page", page)

    def test_errors_that_pass_are_tried_again_and_cause_no_second_batch(self, shop):
        for status in (408, 409, 500):
            shop.stand_in(f"/fail?status={status}", "POST")

        assert shop.call("outcomes", shop.call("start_run", 2)) == [None, None]

        counts = shop.stand_in()
        assert counts["refused"] == {"error 408": 1, "error 409": 1, "error 500": 1}
        assert (counts["files"], counts["batches"]) == (2, 2)


def test_a_worker_killed_before_it_hears_of_its_batch_causes_no_second_one(closing):
    shop = closing(Shop("--create-seconds=600", "--batch-seconds=0", CELERY_ANTFLOW_LEASE=3))
    [worker] = shop.start_workers(1, concurrency=1)
    page = shop.call("start_run", 1)
    wait_until(lambda: shop.stand_in()["batches"])
    assert "Running" in shop.call("page", page)

    worker.kill()
    assert shop.call("rows", "batches.Job")[0]["batch_id"] == ""
    shop.start_workers(1, concurrency=1)

    assert shop.call("outcomes", page) == [None]
    assert (shop.stand_in()["files"], shop.stand_in()["batches"]) == (1, 1)


def test_a_worker_killed_while_polling_leaves_the_same_batch_to_the_next(closing):
    shop = closing(Shop("--call-seconds=1", "--batch-seconds=3", CELERY_ANTFLOW_LEASE=3))
    [worker] = shop.start_workers(1, concurrency=1)
    page = shop.call("start_run", 1)
    wait_until(lambda: shop.stand_in()["calls"] >= 3)  # upload, create, and a poll under way

    worker.kill()
    [before] = shop.call("rows", "batches.Job")
    shop.start_workers(1, concurrency=1)

    assert shop.call("outcomes", page) == [None]
    assert shop.call("rows", "batches.Job")[0]["batch_id"] == before["batch_id"]
    assert shop.stand_in()["batches"] == 1
