"""Files and batches, in memory, in the shapes that the real API gives them."""

import json
import threading
import time
import uuid
from collections import Counter

from stand_in import validation
from stand_in.validation import Json


class Account:
    """A batch ends `batch_seconds` after it is created. One in every `fail_every` fails.

    A batch fails at once if it is invalid, or would put over `queue_tokens` in its model's queue.
    """

    def __init__(self, batch_seconds: float, fail_every: int, queue_tokens: int) -> None:
        self._batch_seconds = batch_seconds
        self._fail_every = fail_every
        self._queue_tokens = queue_tokens
        self._lock = threading.Lock()
        self._files: dict[str, bytes] = {}
        self._batches: dict[str, Json] = {}
        self._endings: dict[str, tuple[float, Json]] = {}
        #: Makes the next batch expire once it has answered this many requests.
        self.expire_after: int | None = None
        self.reset_counts()

    def reset_counts(self) -> None:
        """Files and batches stay, so that an earlier run can still be retried."""
        #: The model, the tokens and the time of ending of each batch that was let into the queue.
        self._queued: list[tuple[str | None, int, float]] = []
        self._submissions: Counter[str] = Counter()
        self._uploaded_at: dict[str, float] = {}
        self._first_polled_at: dict[str, float] = {}

    def upload(self, name: str, content: bytes) -> Json:
        with self._lock:
            file_id = self._keep(content)
            self._uploaded_at[file_id] = time.monotonic()
        return {
            "id": file_id,
            "object": "file",
            "bytes": len(content),
            "created_at": int(time.time()),
            "filename": name,
            "purpose": "batch",
            "status": "processed",
        }

    def content(self, file_id: str) -> bytes:
        return self._files[file_id]

    def create_batch(self, order: Json) -> Json:
        if order["endpoint"] not in validation.ENDPOINTS:
            raise ValueError(f"the endpoint {order['endpoint']!r} takes no batches")
        requests = [json.loads(line) for line in self.content(order["input_file_id"]).splitlines()]
        batch = {
            **order,
            "id": f"batch_{uuid.uuid4().hex[:12]}",
            "object": "batch",
            "created_at": int(time.time()),
            "status": "in_progress",
        }
        with self._lock:
            self._batches[batch["id"]] = batch
            self._submissions[order["input_file_id"]] += 1
            self._endings[batch["id"]] = self._plan_ending(requests, order["endpoint"])
        return batch | {"status": "validating"}

    def _plan_ending(self, requests: list[Json], endpoint: str) -> tuple[float, Json]:
        """Return when the batch will end, and the fields that it will then have."""
        now = time.monotonic()
        if not requests:
            return now, _failed(validation.error("empty_file", "The input file is empty."))
        if errors := list(validation.errors_in(requests, endpoint)):
            return now, _failed(*errors)
        model, tokens = validation.model_of(requests[0]), validation.tokens_in(requests)
        queued = sum(size for name, size, end in self._queued if name == model and end > now)
        if queued + tokens > self._queue_tokens:
            message = f"The queue for {model} is full. Limit: {self._queue_tokens:,} tokens."
            return now, _failed(validation.error("token_limit_exceeded", message))
        ends_at = now + self._batch_seconds
        self._queued.append((model, tokens, ends_at))
        if self._fail_every and len(self._queued) % self._fail_every == 0:
            message = f"The stand-in fails one batch in {self._fail_every}."
            return ends_at, _failed(validation.error("stand_in", message))
        return ends_at, self._work_through(requests)

    def _work_through(self, requests: list[Json]) -> Json:
        reached, self.expire_after = self.expire_after, None
        ending: Json = {"status": "completed" if reached is None else "expired"}
        replies = [_reply(request) for request in requests[:reached]]
        replies += [_expired(request) for request in requests[len(replies) :]]
        for field, is_answer in ("output_file_id", True), ("error_file_id", False):
            if chosen := [reply for reply in replies if _is_answer(reply) == is_answer]:
                ending[field] = self._keep("".join(f"{json.dumps(r)}\n" for r in chosen).encode())
        return ending

    def poll(self, batch_id: str) -> Json:
        with self._lock:
            batch = self._as_it_stands(batch_id)
            self._first_polled_at.setdefault(batch["input_file_id"], time.monotonic())
            return batch

    def list_batches(self, after: str | None, limit: int) -> Json:
        with self._lock:
            ids = list(reversed(self._batches))
            ids = ids[ids.index(after) + 1 :] if after else ids
            page = [self._as_it_stands(batch_id) for batch_id in ids[:limit]]
        return {"object": "list", "data": page, "has_more": len(ids) > limit}

    def counts(self) -> Json:
        """`unwatched` has each file's seconds from its upload to the first poll of its batch."""
        with self._lock:
            return {
                "files": len(self._uploaded_at),
                "batches": self._submissions.total(),
                "batches_queued": len(self._queued),
                "submitted_twice": sum(count > 1 for count in self._submissions.values()),
                "unwatched": [
                    self._first_polled_at.get(file_id, time.monotonic()) - uploaded_at
                    for file_id, uploaded_at in self._uploaded_at.items()
                ],
            }

    def _keep(self, content: bytes) -> str:
        file_id = f"file-{uuid.uuid4().hex[:12]}"
        self._files[file_id] = content
        return file_id

    def _as_it_stands(self, batch_id: str) -> Json:
        ends_at, ending = self._endings[batch_id]
        return self._batches[batch_id] | (ending if time.monotonic() >= ends_at else {})


def _failed(*errors: Json) -> Json:
    return {"status": "failed", "errors": {"object": "list", "data": errors}}


def _reply(request: Json) -> Json:
    if request["body"].get("messages") == []:
        refusal = {"error": {"message": "The messages are empty.", "code": "empty_array"}}
        return _line(request, response={"status_code": 400, "body": refusal})
    message = {"role": "assistant", "content": "The stand-in has no model to ask."}
    body = {"model": request["body"].get("model"), "choices": [{"index": 0, "message": message}]}
    return _line(request, response={"status_code": 200, "body": body})


def _expired(request: Json) -> Json:
    return _line(request, error={"code": "batch_expired", "message": "The batch ran out of time."})


def _line(request: Json, response: Json | None = None, error: Json | None = None) -> Json:
    ids = {"id": f"batch_req_{uuid.uuid4().hex[:12]}", "custom_id": request["custom_id"]}
    return {**ids, "response": response, "error": error}


def _is_answer(reply: Json) -> bool:
    return reply["response"] is not None and reply["response"]["status_code"] == 200
