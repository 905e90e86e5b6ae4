"""HTTP on loopback: the five calls that the example makes, and five for looking and steering.

GET  /counts              what it has seen
POST /reset               start its counts again
POST /busy?seconds=N      answer 429 to everything for a while
POST /fail?status=N       answer the next call with that status
POST /expire?after=N      have the next batch expire after N requests
"""

import contextlib
import email.policy
import json
import math
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, cast
from urllib.parse import parse_qsl, urlsplit

from stand_in.account import Account
from stand_in.meter import Meter, RefusedError
from stand_in.validation import Json


@dataclass(frozen=True)
class Behaviour:
    upload_seconds: float = 0.25
    call_seconds: float = 0.05
    #: From creating a batch to saying so: a client that dies meanwhile has paid and does not know.
    create_seconds: float = 0.1
    batch_seconds: float = 2.0
    fail_every: int = 10
    #: The most prompt tokens that one model's unfinished batches may hold.
    queue_tokens: int = 2_000_000


class StandIn(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int, behaviour: Behaviour) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.behaviour = behaviour
        self.meter = Meter()
        self.account = Account(
            behaviour.batch_seconds, behaviour.fail_every, behaviour.queue_tokens
        )

    def reset(self) -> None:
        self.meter = Meter()
        self.account.reset_counts()

    def counts(self) -> Json:
        return self.meter.counts() | self.account.counts()


class Handler(BaseHTTPRequestHandler):
    server: StandIn
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # The reply goes out after the meter's block, so a client's next call never overlaps it.
        try:
            self._reply(200, self._route(body))
        except RefusedError as refusal:
            code = "rate_limit_exceeded" if refusal.status == 429 else None
            self._reply(refusal.status, _error(f"Refused: {refusal}.", code), refusal.retry_after)
        except LookupError as missing:
            self._reply(404, _error(f"Not found: {missing}.", "not_found"))
        except (TypeError, ValueError) as problem:
            self._reply(400, _error(f"Bad request: {problem}.", "invalid_request"))

    do_POST = do_GET  # noqa: N815 - http.server's name

    def _route(self, body: bytes) -> Json | bytes:
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        match self.command, *url.path.strip("/").split("/"):
            case "GET", "counts":
                pass
            case "POST", "reset":
                self.server.reset()
            case "POST", "busy":
                self.server.meter.be_busy(float(query["seconds"]))
            case "POST", "fail":
                self.server.meter.fail_next(int(query["status"]))
            case "POST", "expire":
                self.server.account.expire_after = int(query["after"])
            case route:
                return self._call_api(route, query, body)
        return self.server.counts()

    def _call_api(self, route: tuple[str, ...], query: dict[str, str], body: bytes) -> Json | bytes:
        account, meter, behaviour = self.server.account, self.server.meter, self.server.behaviour
        match route:
            case "POST", "v1", "files":
                with meter.admit("upload"):
                    time.sleep(behaviour.upload_seconds)
                    return account.upload(*self._attached_file(body))
            case "POST", "v1", "batches":
                with meter.admit("batch", creates_batch=True):
                    batch = account.create_batch(json.loads(body))
                    time.sleep(behaviour.create_seconds)
                    return batch
            case "GET", "v1", "batches":
                with meter.admit("batch"):
                    time.sleep(behaviour.call_seconds)
                    return account.list_batches(query.get("after"), int(query.get("limit", 20)))
            case "GET", "v1", "batches", batch_id:
                with meter.admit("batch"):
                    time.sleep(behaviour.call_seconds)
                    return account.poll(batch_id)
            case "GET", "v1", "files", file_id, "content":
                with meter.admit("download"):
                    time.sleep(behaviour.call_seconds)
                    return account.content(file_id)
        raise LookupError(self.path)

    def _attached_file(self, body: bytes) -> tuple[str, bytes]:
        head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        for part in email.message_from_bytes(head + body, policy=email.policy.HTTP).walk():
            if name := part.get_filename():
                return name, cast(bytes, part.get_payload(decode=True))
        raise ValueError("no file is attached")

    def _reply(self, status: int, value: Json | bytes, retry_after: float = 0) -> None:
        is_file = isinstance(value, bytes)
        content = value if isinstance(value, bytes) else json.dumps(value).encode()
        with contextlib.suppress(ConnectionError):  # the client has gone
            self.send_response(status)
            self.send_header("Content-Type", f"application/{'jsonl' if is_file else 'json'}")
            self.send_header("Content-Length", str(len(content)))
            if retry_after:
                self.send_header("retry-after", str(math.ceil(retry_after)))
                self.send_header("retry-after-ms", str(math.ceil(retry_after * 1000)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *args: Any) -> None:
        """Keep quiet: the counts say what happened."""


def _error(message: str, code: str | None) -> Json:
    return {"error": {"message": message, "type": "invalid_request_error", "code": code}}
