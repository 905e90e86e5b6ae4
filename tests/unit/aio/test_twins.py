"""One definition gives an operation's blocking form and its async form."""

import asyncio
import threading
from concurrent.futures import Future

import pytest
from celery import Celery, _state

from celery_antflow.aio.client.twins import Pause, async_twin, blocking, waiting
from tests.harness import wait_until


class Door:
    def __init__(self):
        self.opened, self.waiters = Future(), []

    @blocking
    def where(self):
        return threading.current_thread(), _state.get_current_app()

    awhere = async_twin(where)

    @waiting
    def enter(self, name):
        self.waiters.append(name)
        try:
            yield Pause(0.001)
            yield Pause(until=self.opened)
            return self.opened.result(0), name
        finally:
            self.waiters.remove(name)

    aenter = async_twin(enter)


def test_the_twin_runs_elsewhere_with_the_callers_app(monkeypatch):
    app = Celery(set_as_current=False)
    monkeypatch.setattr(_state._tls, "current_app", app)
    thread, seen = asyncio.run(Door().awhere())
    assert (thread is threading.current_thread(), seen) == (False, app)
    assert Door.awhere.__qualname__ == "Door.awhere"


def test_the_blocking_form_names_its_twin_once_and_only_on_a_loop(caplog):
    async def main():
        await Door().awhere()
        assert not caplog.messages
        Door().where()
        Door().where()

    Door().where()
    asyncio.run(main())
    (message,) = caplog.messages
    assert message.startswith("Door.where() blocks")
    assert message.endswith("Await awhere().")


def test_the_blocking_form_waits_in_the_caller():
    door = Door()
    threading.Timer(0.05, door.opened.set_exception, [KeyError()]).start()
    with pytest.raises(KeyError):
        door.enter("me")


def test_waiters_hold_no_thread_and_a_cancelled_one_cleans_up():
    door, threads_before = Door(), threading.active_count()

    async def main():
        leaver, *others = [asyncio.create_task(door.aenter(n)) for n in range(200)]
        await asyncio.to_thread(wait_until, lambda: len(door.waiters) == 200)
        assert threading.active_count() <= threads_before + 5
        leaver.cancel()
        await asyncio.to_thread(wait_until, lambda: 0 not in door.waiters)
        door.opened.set_result("in")
        return await asyncio.gather(*others)

    assert asyncio.run(main()) == [("in", n) for n in range(1, 200)]
