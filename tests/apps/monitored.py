"""Tasks to watch and steer."""

from celery_antflow import Debounce, Pipeline, Snooze, Stage, limited_task, mutex, task_blocked
from tests.harness import latch, make_app, mark, span

app = make_app()


@task_blocked.connect
def note_block(sender, task_id, reason, limit, message, **_):
    mark("blocked", task=sender, id=task_id, reason=reason, limit=limit, message=message)


@limited_task(app=app, name="shop.deploy", mutex="deploy-{env}")
def deploy(version="1", env="prod", wait=None):
    with span("deploy", version=version):
        if wait:
            latch(wait).wait()
    if version == "bad":
        raise ValueError("no such version")
    return f"deployed {version}"


@limited_task(app=app, name="shop.hurry", mutex="deploy-prod", wait_timeout=0.5)
def hurry():
    pass


@limited_task(app=app, name="shop.nightly", mutex="deploy-prod", on_conflict="skip")
def nightly():
    pass


@limited_task(app=app, name="shop.poll", bind=True, mutex="poll")
def poll(self):
    if self.request.snoozes < 2:
        raise Snooze(0.05)
    return "polled"


@limited_task(app=app, name="shop.flaky", bind=True, mutex="deploy-prod")
def flaky(self):
    if not self.request.retries:
        latch("retry").wait()
        raise self.retry(countdown=0.5)
    return "at last"


@limited_task(app=app, name="shop.deliver", bind=True, mutex="endpoint-{endpoint}", max_retries=1)
def deliver(self, endpoint, event):
    mark("deliver", event=event, retries=self.request.retries)
    if not latch("mended").is_open:
        raise self.retry(exc=ConnectionError(f"{endpoint} is down\n{'<b>' * 100}"), countdown=0)
    return event


@limited_task(app=app, name="shop.index", debounce=Debounce(600))
def index(page):
    pass


@app.task(name="shop.plain")
def plain(value=None):
    return value


@app.task(name="billing.plain", ignore_result=True)
def unheard():
    pass


@app.task(name="shop.transfer")
def transfer(first, second):
    with mutex(first), span("first"):
        latch("second").wait()
        with mutex(second):
            return "moved"


@app.task(name="shop.upload")
def upload(path):
    if path == "refused":
        raise PermissionError(path)
    return path


@app.task(name="shop.watch")
def watch(path):
    with span("watch"):
        latch().wait()
    return path


batches = Pipeline(
    name="batches",
    stages=[Stage("upload", workers=2, tasks=[upload]), Stage("watch", workers=1, tasks=[watch])],
)


@app.task(name="shop.pages")
def pages(count):
    return list(range(count))


@app.task(name="shop.read")
def read(page):
    if page and not latch("mended").is_open:
        raise ValueError(f"<b>page {page}</b>")
    return page


books = Pipeline(
    name="books",
    stages=[
        Stage("split", workers=1, tasks=[pages], fan_out=True),
        Stage("read", workers=2, tasks=[read]),
    ],
)
