"""The usual ways to put a mutex around a Celery task, and a link for plain chains."""

from __future__ import annotations

from typing import Any

import redis
from dramatiq.rate_limits import ConcurrentRateLimiter
from dramatiq.rate_limits.backends import RedisBackend

from benchmarks.apps import HOLD_SECONDS, Config
from benchmarks.journal import Journal

TOKENS = "tokens"


def add_tasks(app: Any, config: Config, journal: Journal) -> None:
    client = redis.Redis.from_url(config.store_url, socket_timeout=None)
    limiter = ConcurrentRateLimiter(RedisBackend(client=client), "limiter", limit=1)

    @app.task(name="echo", shared=False)
    def echo(item: object) -> object:
        return item

    @app.task(name="noop", shared=False)
    def noop(number: int) -> None:
        journal.note(number)

    @app.task(name="unguarded", shared=False)
    def unguarded(number: int) -> None:
        journal.note(number, HOLD_SECONDS)

    @app.task(name="retry", bind=True, max_retries=None, shared=False)
    def try_or_retry(self: Any, number: int) -> None:
        with limiter.acquire(raise_on_failure=False) as is_acquired:
            if not is_acquired:
                raise self.retry(countdown=1)
            journal.note(number, HOLD_SECONDS)

    @app.task(name="lock", shared=False)
    def block_on_lock(number: int) -> None:
        with client.lock("lock", timeout=30):
            journal.note(number, HOLD_SECONDS)

    @app.task(name="blpop", shared=False)
    def block_on_token(number: int) -> None:
        client.blpop([TOKENS])
        try:
            journal.note(number, HOLD_SECONDS)
        finally:
            client.rpush(TOKENS, "token")
