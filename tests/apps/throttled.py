"""Tasks under rates. `CLOCK_SKEW` puts a worker's wall clock wrong by some seconds."""

import os
import time
import urllib.request

from celery_antflow import RateLimit, Semaphore, current_permit, limited_task, rate_limit
from tests.harness import latch, make_app, mark, span

if skew := float(os.environ.get("CLOCK_SKEW", "0")):
    true_time = time.time
    time.time = lambda: true_time() + skew

app = make_app()
requests = RateLimit("requests", 20, per=1, burst=1)
tokens = RateLimit("tokens", 1000, per=1, burst=200)


@limited_task(app=app, throttle=RateLimit("starts", 10, per=1, burst=1))
def paced():
    # A fencing token follows the store's clock, in microseconds.
    mark("paced", admitted=current_permit().token / 1e6)


@limited_task(app=app, throttle="3/h")
def hourly():
    mark("hourly")


@limited_task(app=app, throttle=[requests, tokens.cost(lambda size: size)])
def complete(size):
    mark("complete", size=size)


@limited_task(app=app, call_rate=3, call_rate_period=1.5, call_rate_burst=1)
def fetch(url, times):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(times):
        with rate_limit(), direct.open(url, timeout=30):
            mark("fetched")


@limited_task(
    app=app,
    throttle=RateLimit("tenant", 1, per=3600, key="{tenant}"),
    semaphore=Semaphore("db", 1),
)
def sync(tenant):
    mark("sync", tenant=tenant)


@limited_task(app=app, mutex="m")
def exclusive():
    with span("exclusive"):
        latch().wait()


@app.task
def busy():
    with span("busy"):
        latch().wait()
