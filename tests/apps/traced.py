"""Tasks under the real SDKs of OpenTelemetry and Sentry, which write to the test's spans file."""

import asyncio
import logging
import os
import signal

import sentry_sdk
from celery import signals
from celery.result import allow_join_result
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import get_current_span
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from celery_antflow import Batch, Pipeline, Snooze, Stage, WaitTimeout, limited_task
from tests.harness import latch, make_app, mark, span

app = make_app()


class Exporter(SpanExporter):
    def export(self, spans):
        for each in spans:
            mark(
                "otel",
                title=each.name,
                trace=each.context.trace_id,
                id=each.context.span_id,
                parent=each.parent and each.parent.span_id,
                links=[link.context.trace_id for link in each.links],
                seconds=(each.end_time - each.start_time) / 1e9,
                status=each.status.status_code.name,
                description=each.status.description,
                attributes=dict(each.attributes),
                errors=[event.attributes["exception.type"] for event in each.events],
            )
        return SpanExportResult.SUCCESS


class SentryTransport(Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            mark(f"sentry {item.type}", payload=item.payload.json)


def start_opentelemetry(**_):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(Exporter()))
    links = bool(os.environ.get("TRACE_WITH_LINKS"))
    CeleryInstrumentor().instrument(tracer_provider=provider, use_span_links=links)


def start_sentry():
    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",
        transport=SentryTransport,
        traces_sample_rate=1,
        default_integrations=False,
        integrations=[CeleryIntegration(), LoggingIntegration(event_level=logging.ERROR)],
    )


def mark_traces():
    mark(
        "traces",
        otel=get_current_span().get_span_context().trace_id,
        sentry=sentry_sdk.get_traceparent().partition("-")[0],
    )


if where := os.environ.get("TRACE_IN"):
    start_sentry()
    if where == "pool":
        signals.worker_process_init.connect(start_opentelemetry)
    else:
        start_opentelemetry()


@limited_task(app=app, name="hold", mutex="door")
def hold():
    with span("hold"):
        latch("go").wait()


@limited_task(app=app, name="enter", mutex="door")
def enter(fails=False):
    if fails:
        raise ValueError("in the body")


@limited_task(app=app, name="enter_by_store", mutex="door", send_to="store")
def enter_by_store(fails=False):
    if fails:
        raise ValueError("in the body")


@limited_task(app=app, name="enter_async", mutex="door")
async def enter_async(fails=False):
    await asyncio.sleep(0.01)
    if fails:
        raise ValueError("in the body")


@limited_task(app=app, name="impatient", mutex="door", wait_timeout=0.3)
def impatient():
    pass


@limited_task(app=app, name="resigned", mutex="door", wait_timeout=0.1, throws=(WaitTimeout,))
def resigned():
    pass


@limited_task(app=app, name="bad_key", mutex=lambda order: order["missing"])
def bad_key(order):
    pass


@limited_task(app=app, name="gather", batch=Batch(2, max_wait=100))
def gather(n):
    return [ValueError("in the list") if each else each for each in n]


@limited_task(app=app, name="die", mutex="door")
def die():
    os.kill(os.getpid(), signal.SIGKILL)


@limited_task(app=app, name="poll", bind=True, mutex="poll")
def poll(self):
    mark_traces()
    if self.request.snoozes < 2:
        raise Snooze(0.05)


@limited_task(app=app, name="retry", bind=True, mutex="retry")
def retry(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return sorted(self.request.headers)


@app.task(name="first")
def first(n):
    mark_traces()
    return n


@app.task(name="second")
def second(n):
    mark_traces()
    return n


@app.task(name="pages")
def pages(n):
    return list(range(n))


@app.task(name="send")
def send(given):
    """The sender runs on the worker too, since the SDKs patch Celery for a whole process."""
    mark_traces()
    return app.signature(given).apply_async().id


@app.task(name="run_split")
def run_split():
    mark_traces()
    stages = [
        Stage("split", workers=1, tasks=[pages], fan_out=True),
        Stage("read", workers=2, tasks=[first]),
        Stage("bind", workers=1, tasks=[second], join=True),
    ]
    with allow_join_result():
        return [result.value for result in Pipeline(stages=stages).run([3])]


@app.task(name="run_pipeline")
def run_pipeline(how):
    mark_traces()
    stages = [Stage("one", workers=1, tasks=[first]), Stage("two", workers=1, tasks=[second])]
    pipeline = Pipeline(stages=stages)

    async def run_on_a_loop():
        return await pipeline.arun([1, 2])

    with allow_join_result():
        results = asyncio.run(run_on_a_loop()) if how == "arun" else pipeline.run([1, 2])
    return [result.value for result in results]
