"""`Pipeline`: what users build and run."""

from __future__ import annotations

import contextlib
import inspect
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Sequence
from operator import attrgetter
from typing import Any, cast

from celery import chain

from celery_antflow.aio.client.twins import Steps, async_twin, blocking, is_loop_running, waiting
from celery_antflow.compat.apps import current_app, is_waiting_forbidden
from celery_antflow.errors import AntflowError, ConfigurationError
from celery_antflow.limits.needs import check_name
from celery_antflow.pipeline.client import async_stream, inputs
from celery_antflow.pipeline.client.eager import EagerLauncher
from celery_antflow.pipeline.client.launcher import Launcher
from celery_antflow.pipeline.client.run import Run, read
from celery_antflow.pipeline.definition.builder import (
    build_links,
    check_pipeline_name,
    check_stages,
)
from celery_antflow.pipeline.definition.signatures import as_task, require_install
from celery_antflow.pipeline.definition.stage import Stage
from celery_antflow.pipeline.results import PipelineResult


class WouldBlock(AntflowError, RuntimeError):
    """Waiting here would take a pool process that the pipeline itself may need."""


class Pipeline:
    """Stages that each item goes through, as a Celery chain.

    Pipelines with the same `name` share their stages' limits. `on_complete` is a task or a
    signature that is called with a run's id when that run is done.
    """

    def __init__(
        self, stages: Sequence[Stage], *, name: str | None = None, on_complete: Any = None
    ) -> None:
        self.stages = check_stages(stages)
        default = "+".join(stage.name for stage in self.stages)
        self.name = check_pipeline_name(default if name is None else name, self.stages)
        try:
            self._on_complete = None if on_complete is None else as_task(on_complete)
        except ConfigurationError as error:
            raise ConfigurationError(f"on_complete of pipeline {self.name!r}: {error}") from None

    def __repr__(self) -> str:
        return f"<Pipeline {self.name!r}: {' | '.join(stage.name for stage in self.stages)}>"

    async def __aenter__(self) -> Pipeline:
        """For code written against AntFlow. Here there is nothing to start or to stop."""
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def run(self, items: Iterable[Any], *, progress: bool = False) -> list[PipelineResult]:
        """Return every item's result, failed ones too, in input order.

        In a running event loop it is `arun`, and must be awaited.
        """
        if is_loop_running():
            return cast("list[PipelineResult]", self.arun(items, progress=progress))
        return sorted(self._stream(items, progress, "run"), key=attrgetter("index"))

    async def arun(
        self, items: Iterable[Any] | AsyncIterable[Any], *, progress: bool = False
    ) -> list[PipelineResult]:
        """`run`, for asyncio."""
        async with contextlib.aclosing(self.astream(items, progress=progress)) as results:
            return sorted([result async for result in results], key=attrgetter("index"))

    def stream(
        self, items: Iterable[Any], *, progress: bool = False
    ) -> Generator[PipelineResult, None, None]:
        """Yield results as items end. Leaving early cancels the items that have not begun.

        In a running event loop it is `astream`, and is read with `async for`.
        """
        if is_loop_running():
            results = self.astream(items, progress=progress)
            return cast("Generator[PipelineResult, None, None]", results)
        return self._stream(items, progress, "stream")

    def astream(
        self, items: Iterable[Any] | AsyncIterable[Any], *, progress: bool = False
    ) -> AsyncGenerator[PipelineResult, None]:
        """`stream`, for asyncio."""
        if not isinstance(items, AsyncIterable):
            _check_items(items)
        return async_stream.stream(self._launcher(None), items, progress=progress)

    @waiting
    def submit(self, items: Iterable[Any], *, run_id: str | None = None) -> Steps[Run]:
        """Store all the items as a run that needs no client. The same `run_id` twice is one run."""
        _check_items(items)
        launcher = self._launcher(run_id)
        yield from inputs.submit(launcher, items)
        return Run(launcher)

    @blocking
    def attach(self, run_id: str) -> Run:
        """Return a run of this pipeline, in any process. Raises `AntflowError` if there is none."""
        launcher = self._launcher(check_name(run_id, "run_id"))
        read(launcher)
        return Run(launcher)

    asubmit = async_twin(submit)
    aattach = async_twin(attach)

    def s(self, *args: Any, **kwargs: Any) -> Any:
        """Return one item as a Celery chain, which takes the same limits as runs do."""
        if splitting := next((stage for stage in self.stages if stage.fan_out), None):
            raise ConfigurationError(
                f"Pipeline {self.name!r} cannot be a Celery chain, because stage "
                f"{splitting.name!r} has fan_out=True and parts are kept in a run. Use "
                "submit([item]), with on_complete for whatever should follow."
            )
        app = self._app()
        links = build_links(app, self.name, self.stages, in_run=False)
        first, *rest = (link for _, link in links)
        return chain([first.clone(args, kwargs), *rest], app=app)

    def _stream(
        self, items: Iterable[Any], progress: bool, method: str
    ) -> Generator[PipelineResult, None, None]:
        _check_items(items)
        launcher = self._launcher(None)
        _check_may_block(launcher.app, method)
        return _each_result(inputs.Stream(launcher, items, progress=progress))

    def _app(self) -> Any:
        # Functions are registered on every app, so only the other tasks say which one is meant.
        bound = (
            signature.app
            for stage in self.stages
            for task, signature in zip(stage.tasks, stage.signatures(), strict=True)
            if not inspect.isfunction(task)
        )
        app = next(bound, None) or current_app()
        require_install(app, f"Pipeline {self.name!r}")
        if app.conf.task_protocol != 2:
            raise ConfigurationError("Pipelines need Celery's default task_protocol, which is 2.")
        return app

    def _launcher(self, run_id: str | None) -> Launcher:
        if run_id is not None and not check_name(run_id, "run_id"):
            raise ConfigurationError("run_id must not be empty; leave it out for a fresh one.")
        app = self._app()
        kind = EagerLauncher if app.conf.task_always_eager else Launcher
        return kind(app, self.name, self.stages, self._on_complete, run_id or str(uuid.uuid4()))


def _each_result(stream: inputs.Stream) -> Generator[PipelineResult, None, None]:
    with contextlib.closing(stream.rounds()) as rounds:
        for results in rounds:
            yield from results


def _check_items(items: object) -> None:
    if isinstance(items, Iterable) and not isinstance(items, (str, bytes)):
        return
    if isinstance(items, AsyncIterable):
        raise ConfigurationError("Only arun() and astream() take an asynchronous iterable.")
    raise ConfigurationError(
        f"A pipeline takes an iterable of items, not {items!r:.60}. Put a single item in a list."
    )


def _check_may_block(app: Any, method: str) -> None:
    if is_waiting_forbidden() and not app.conf.task_always_eager:
        raise WouldBlock(
            f"{method}() in a task holds a pool process that the pipeline may need. Use submit() "
            "with on_complete, or else celery.result.allow_join_result()."
        )
