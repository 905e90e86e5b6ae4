"""Tells any number of waiters that their runs have changed, with one thread for each store."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future

from celery_antflow.aio.client.twins import Pause
from celery_antflow.store import runs
from celery_antflow.store.store import Store

#: A waiter that comes while the thread is reading is noticed after at most this long.
_SECONDS_FOR_A_READ = 0.05
#: A run can become done with no news, as when its client dies. So waiters look again each second,
#: but all of them together no more often than this.
_MOST_LOOKS_EACH_SECOND = 200


class _Watchers:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        #: By store: each waiter's future, and its run as it has read it. A store that is listed
        #: here has a thread.
        self._waiters: dict[Store, dict[Future[None], runs.Record]] = {}

    @contextlib.contextmanager
    def pause(self, store: Store, run: runs.Record, seconds: float) -> Iterator[Pause]:
        """Give a pause that ends once there is news since `run` was read, or sooner."""
        news: Future[None] = Future()
        with self._lock:
            if store not in self._waiters:
                threading.Thread(
                    target=self._watch, args=(store,), name="antflow-news", daemon=True
                ).start()
            waiters = self._waiters.setdefault(store, {})
            waiters[news] = run
        try:
            yield Pause(min(seconds, max(1, len(waiters) / _MOST_LOOKS_EACH_SECOND)), news)
        finally:
            with self._lock:
                waiters.pop(news, None)

    def _watch(self, store: Store) -> None:
        with contextlib.closing(runs.News(store)) as news:
            while waiters := self._unanswered(store):
                began = time.monotonic()
                changed = news.wait(waiters.values(), _SECONDS_FOR_A_READ)
                for future, run in waiters.items():
                    if run["id"] in changed:
                        future.set_result(None)
                if not changed:  # The read returns at once if the store is away.
                    time.sleep(max(0, began + _SECONDS_FOR_A_READ - time.monotonic()))

    def _unanswered(self, store: Store) -> dict[Future[None], runs.Record]:
        with self._lock:
            found = {news: run for news, run in self._waiters[store].items() if not news.done()}
            if not found:
                del self._waiters[store]
            return found


pause_until_news = _Watchers().pause
