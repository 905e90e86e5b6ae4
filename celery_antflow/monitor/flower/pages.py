"""The pages that refresh themselves. Each reads the store and fills the template of its name."""

from __future__ import annotations

import asyncio
from functools import partial
from http import HTTPStatus
from typing import Any, ClassVar, cast

from tornado import web

from celery_antflow.apps import store_for
from celery_antflow.errors import AntflowError, ConfigurationError
from celery_antflow.monitor import queries, runs
from celery_antflow.monitor.flower import limit_groups, trends
from celery_antflow.monitor.flower.handler import Handler
from celery_antflow.monitor.flower.history import Point
from celery_antflow.monitor.flower.paging import PageRequest
from celery_antflow.monitor.names import check_limit
from celery_antflow.monitor.queues import queues
from celery_antflow.monitor.views import LimitStatus, State
from celery_antflow.monitor.why import why
from celery_antflow.store.failed import FailedCalls
from celery_antflow.store.families import read_families

Figures = dict[str, Any]


class NotFound(AntflowError):
    """The path names no limit or run."""


class LivePage(Handler):
    template: ClassVar[str]

    def read(self, name: str) -> Figures:
        """Return the template's values, given the name in the path. This runs on a thread."""
        raise NotImplementedError

    @web.authenticated
    async def get(self, name: str = "") -> None:
        figures: Figures = {}
        problem = None
        try:
            figures = await asyncio.to_thread(self.read, name)
        except AntflowError as error:
            problem = str(error)
            if isinstance(error, NotFound):
                self.set_status(HTTPStatus.NOT_FOUND)
        self.show(self.template, name=name, **self.frame(problem), **figures)


class LimitsPage(LivePage):
    template = "limits"

    def read(self, name: str) -> Figures:
        app = self.capp
        if text := self.get_query_argument("q", ""):
            matches = self.page_request().of(limit_groups.search(app, text))
            return {
                "page": matches,
                "groups": [limit_groups.group_of(app, matches.rows)],
                "is_cut_short": matches.total == limit_groups.MOST_MATCHES,
            }
        families = read_families(store_for(app))
        page = self.page_request().of(families)
        return {
            "page": page,
            "groups": [limit_groups.group_of_family(app, family) for family in page.rows],
            "families": families,
            "changed": PageRequest(size=10).read(
                lambda _, count: limit_groups.changed_by_operators(app, count)
            ),
            "queues": queues(app=app),
            "runs": PageRequest(size=5).read(lambda _, count: runs.runs(count=count, app=app)),
        }


class LimitPage(LivePage):
    """One limit, or one family with its keys. A name can be both."""

    template = "limit"

    def read(self, name: str) -> Figures:
        try:
            name = check_limit(name)
        except ConfigurationError as error:
            raise NotFound(str(error)) from None
        limit = limit_groups.limit_named(self.capp, name)
        override = queries.overview_of(self.capp).override_of(name)
        figures = {"limit": limit, "override": override, **self._keys(name)}
        if not (family := figures["family"]):
            self.history.watch(name)
        totals = family or limit
        present = Point(totals.used, totals.waiting) if totals else Point(0, 0)
        figures["charts"] = trends.charts(self.history, name, present, of_family=bool(family))
        return figures | (self._calls(limit) if limit else {})

    def _keys(self, name: str) -> Figures:
        app = self.capp
        if all(key.id == name for key in limit_groups.keys_of(app, name, 0, 2)):
            return {"family": None}
        family = next((it for it in read_families(store_for(app)) if it.name == name), None)
        keys = self.page_request("keys_page").read(
            lambda offset, count: limit_groups.keys_of(app, name, offset, count),
            family.keys if family else 0,
        )
        return {"family": family, "keys": keys, "groups": [limit_groups.group_of(app, keys.rows)]}

    def _calls(self, limit: LimitStatus) -> Figures:
        app = self.capp
        holders = self.page_request("holders_page", size=20).read(
            lambda offset, count: queries.holders_of(limit, count, app, offset), limit.holders
        )
        waiters = self.page_request().read(
            lambda offset, count: queries.waiters_of(limit, count, app, offset), limit.waiting
        )
        # Only `with` blocks can deadlock, and looking for a deadlock reads every running call.
        has_blocks = any(waiter.queue is None for waiter in waiters.rows)
        found = why(limit.id, app=app) if has_blocks else None
        return {
            "holders": holders,
            "waiters": waiters,
            "cycle": found.cycle if found else (),
            "estimate": partial(trends.estimate, self.history, limit),
        }


class CallsPage(LivePage):
    template = "calls"

    def read(self, name: str) -> Figures:
        state = cast("State | None", self.get_query_argument("state", "") or None)
        search = self.get_query_argument("q", "")
        calls = self.page_request().read(
            lambda offset, count: queries.list_calls(
                state=state, search=search, offset=offset, count=count, app=self.capp
            )
        )
        return {"calls": calls, "failed": FailedCalls(store_for(self.capp)).count()}


class RunsPage(LivePage):
    template = "runs"

    def read(self, name: str) -> Figures:
        page = self.page_request(size=20).read(
            lambda offset, count: runs.runs(offset=offset, count=count, app=self.capp)
        )
        return {"runs": page}


class RunPage(LivePage):
    template = "run"

    def read(self, name: str) -> Figures:
        report = runs.report(name, self.number_in_query("from_item", least=0), app=self.capp)
        if report is None:
            raise NotFound(
                f"The store has no run {name!r}. A finished run is kept for result_expires."
            )
        return {"run": report.stats, "failures": report.failures, "next_index": report.next_index}
