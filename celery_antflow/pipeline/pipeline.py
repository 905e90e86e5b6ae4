"""`Pipeline`: what users build and run."""

from __future__ import annotations

import contextlib
import inspect
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Sequence
from operator import attrgetter
from typing import Any, cast

from celery import chain

from celery_antflow.aio.client.twins import Steps, async_twin, blocking, is_loop_running, waiting
from celery_antflow.compat.apps import current_app, is_waiting_forbidden
from celery_antflow.errors import AntflowError, ConfigurationError
from celery_antflow.limits.fairness import Fair
from celery_antflow.limits.needs import OnConflict, check_name
from celery_antflow.pipeline.client import async_stream, inputs
from celery_antflow.pipeline.client.eager import EagerLauncher
from celery_antflow.pipeline.client.launcher import Launcher
from celery_antflow.pipeline.client.run import Run, read
from celery_antflow.pipeline.definition import functions
from celery_antflow.pipeline.definition.builder import (
    build_links,
    check_pipeline_name,
    check_stages,
)
from celery_antflow.pipeline.definition.item_keys import ItemKeys
from celery_antflow.pipeline.definition.signatures import as_task, require_install
from celery_antflow.pipeline.definition.stage import Stage
from celery_antflow.pipeline.results import PipelineResult


class WouldBlock(AntflowError, RuntimeError):
    """Waiting here would take a pool process that the pipeline itself may need."""


class Pipeline:
    """Stages that each item goes through, as a Celery chain.

    name: pipelines with the same name share their stages' limits.
    fair: a `Fair` over `item`, by which keys such as tenants take turns in every line.
    mutex: a name, or a template or function over `item`, that an item holds from start to end.
    on_conflict: what an item does when its mutex is taken, as for a task.
    on_complete: a task or a signature that is called with a run's id when that run is done.
    collect_results: if False, values are not kept, and `run` and `results` return an empty list.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        *,
        name: str | None = None,
        fair: Fair | None = None,
        mutex: str | Callable[..., object] | None = None,
        on_conflict: OnConflict = "wait",
        on_complete: Any = None,
        collect_results: bool = True,
    ) -> None:
        self.stages = check_stages(stages)
        default = "+".join(stage.name for stage in self.stages)
        self.name = check_pipeline_name(default if name is None else name, self.stages)
        self._keys = ItemKeys(
            self.name, self.stages, fair=fair, mutex=mutex, on_conflict=on_conflict
        )
        if not isinstance(collect_results, bool):
            raise ConfigurationError(
                f"collect_results of pipeline {self.name!r} must be True or False, not "
                f"{collect_results!r}."
            )
        self.collect_results = collect_results
        for stage in self.stages:
            # A worker that imports this pipeline can now find its lambdas too.
            stage.function_names(self.name, *functions.OPTIONS)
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
        results = self._stream(items, progress, "run")
        return sorted((each for each in results if self.collect_results), key=attrgetter("index"))

    async def arun(
        self, items: Iterable[Any] | AsyncIterable[Any], *, progress: bool = False
    ) -> list[PipelineResult]:
        """`run`, for asyncio."""
        async with contextlib.aclosing(self.astream(items, progress=progress)) as results:
            kept = [result async for result in results if self.collect_results]
        return sorted(kept, key=attrgetter("index"))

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
        launcher = self._launcher(run_id, is_streamed=False)
        yield from inputs.submit(launcher, items)
        return Run(launcher)

    @blocking
    def attach(self, run_id: str) -> Run:
        """Return a run of this pipeline, in any process. Raises `AntflowError` if there is none."""
        launcher = self._launcher(check_name(run_id, "run_id"), is_streamed=False)
        read(launcher)
        return Run(launcher)

    asubmit = async_twin(submit)
    aattach = async_twin(attach)

    def s(self, *args: Any, **kwargs: Any) -> Any:
        """Return one item as a Celery chain, which takes the same limits as runs do."""
        need_a_run = [f"it has {option}=" for option in self._keys.options] + [
            f"stage {stage.name!r} has {option}="
            for stage in self.stages
            for option in ("fan_out", *functions.CALLBACKS)
            if getattr(stage, option)
        ]
        if need_a_run:
            raise ConfigurationError(
                f"Pipeline {self.name!r} cannot be a Celery chain, because {need_a_run[0]}, which "
                "needs a run. Use submit([item]), with on_complete for whatever should follow."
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

    def _launcher(self, run_id: str | None, *, is_streamed: bool = True) -> Launcher:
        if run_id is not None and not check_name(run_id, "run_id"):
            raise ConfigurationError("run_id must not be empty; leave it out for a fresh one.")
        app = self._app()
        kind = EagerLauncher if app.conf.task_always_eager else Launcher
        return kind(
            app,
            self.name,
            self.stages,
            run_id or str(uuid.uuid4()),
            keys=self._keys,
            on_complete=self._on_complete,
            drops_values=not (is_streamed or self.collect_results),
        )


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
