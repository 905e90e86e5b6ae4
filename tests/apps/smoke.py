from celery_antflow import Pipeline, Semaphore, Stage, limited_task
from tests.harness import latch, make_app, mark, span

app = make_app(antflow_lease=5)


def work(name, n, **fields):
    with span(name, n=n, **fields):
        latch().wait()
    return n


@app.task
def plain():
    return "done"


@limited_task(app=app, mutex="deploy-{env}")
def deploy(n, env):
    return work("deploy", n, env=env)


@limited_task(app=app, concurrency=3)
def export(n):
    return work("export", n)


@limited_task(app=app, throttle="4/h")
def text(n):
    mark("text", n=n)


@limited_task(app=app, semaphore=Semaphore("memory", 1, scope="worker"))
def render(n):
    return work("render", n)


@limited_task(app=app, mutex="ledger", acks_late=True)
def settle(n):
    return work("settle", n)


@app.task
def fetch(n):
    return work("fetch", n)


@app.task
def double(n):
    return 2 * n


pipeline = Pipeline(name="smoke", stages=[Stage("fetch", 2, [fetch]), Stage("double", 1, [double])])
