"""A user's code, for mypy and pyright with `celery-types`. It is checked, and never run.

Each `type: ignore` marks a mistake that both must find.
"""

from typing import Any

from celery import Celery, Task, chain
from celery.canvas import Signature
from celery.result import AsyncResult
from typing_extensions import assert_type

import celery_antflow
from celery_antflow import (
    Batch,
    Fair,
    LimitedTask,
    Permit,
    RateLimit,
    Semaphore,
    Snooze,
    limited_task,
    mutex,
)

app = Celery("shop")
celery_antflow.install(app)
db = Semaphore("db", 5)


@limited_task
def bare(n: int) -> int:
    return n


@limited_task(mutex="deploy-{env}", semaphore=db, throttle=RateLimit("api", 10), acks_late=True)
def deploy(version: str, env: str = "prod") -> bool:
    return version == env


@limited_task(bind=True, concurrency=5, fair=Fair("{job}"), autoretry_for=(OSError,))
def poll(self: LimitedTask, job: int) -> str:
    assert_type(self.request.snoozes, int)
    assert_type(self.request.retries, int)
    self.request.snoozed  # type: ignore  # noqa: B018
    if self.request.snoozes < job:
        raise Snooze(60)
    raise self.retry(countdown=5)


@limited_task(bind=True, concurrency=5)
def with_celerys_self(self: "Task[Any, Any]", job: int) -> None: ...


class Audited(Task[Any, Any]):
    auditor = "nobody"


@limited_task(base=Audited, bind=True, mutex="books", auditor="finance")
def close_books(self: Audited, year: int) -> str:
    return self.auditor


@limited_task(concurrency=100)
async def fetch(url: str) -> bytes:
    return url.encode()


@limited_task(batch=Batch(64, max_wait=0.5))
def embed(text: list[str]) -> list[int]:
    return [len(each) for each in text]


def send(task: "Task[[int], int]") -> None:
    task.delay(1)


def what_is_known() -> None:
    assert_type(deploy("1.0"), bool)
    assert_type(deploy.delay("1.0", env="staging"), AsyncResult[bool])
    assert_type(deploy.apply_async(["1.0"], countdown=5, mutex="other").get(), bool)
    assert_type(deploy.apply(("1.0",)).get(), bool)
    assert_type(deploy.delay_many([("1.0",), ("1.1",)]), list[AsyncResult[bool]])
    assert_type(deploy.s("1.0"), Signature[bool])
    assert_type(poll.delay(1).get(), str)
    assert_type(close_books.delay(2020).get(), str)
    assert_type(fetch.delay("url").get(), bytes)
    deploy.delay_on_commit("1.0")
    embed.delay("one text")
    chain(bare.s(1), bare.s()).delay()
    send(bare)
    with mutex("report") as permit:
        assert_type(permit, Permit)


async def what_is_known_on_a_loop() -> None:
    assert_type(await fetch("url"), bytes)
    assert_type(await fetch.adelay("url"), AsyncResult[bytes])
    assert_type(await deploy.aapply_async(["1.0"], priority=3), AsyncResult[bool])


def mistakes() -> None:
    deploy.dealy("1.0")  # type: ignore
    deploy.delay(1)  # type: ignore
    deploy.si("1.0", enviroment="prod")  # type: ignore
    deploy.delay("1.0").gte()  # type: ignore
    deploy.apply_async(["1.0"], count_down=5)  # type: ignore
    poll.delay()  # type: ignore
    fetch.delay(b"url")  # type: ignore
    embed.dealy("one text")  # type: ignore
    send(deploy)  # type: ignore
    limited_task(concurrency="3")  # type: ignore
    limited_task(bind=True, on_conflict="newest")  # type: ignore
    limited_task(max_retries="3")  # type: ignore
    limited_task(bind=True)(has_no_self)  # type: ignore


def has_no_self(job: int) -> None: ...
