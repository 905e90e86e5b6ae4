"""Tasks with each policy, which eager mode and workers must treat alike."""

from celery_antflow import (
    Batch,
    Debounce,
    RateLimit,
    Semaphore,
    Unique,
    current_permit,
    limited_task,
)
from tests.harness import latch, make_app, mark, span, wait_until

app = make_app()
HOUR = 3600


def define(name, **options):
    """The task's first attempt sends calls with the values in `sends`, and then does `then`."""

    @limited_task(app=app, name=name, bind=True, **options)
    def task(self, key, value, sends=(), then=None):
        with span("run", value=value):
            if self.request.retries:
                return value
            for each in sends:
                mark("sent", value=each, id=self.delay(key, each).id)
            if then in ("wait", "wait and retry"):
                latch().wait()
            if then == "wait to be replaced":
                wait_until(lambda: current_permit().lost)
        if then in ("retry", "wait and retry"):
            raise self.retry(countdown=0.2, priority=9)
        if then == "fail":
            raise ValueError(value)
        return value

    return task


unique = define("unique", unique="{key}")
follow_up = define("follow_up", unique=Unique("{key}", until="started"))
remembered = define("remembered", unique=Unique("{key}", period=HOUR))
forgetful = define("forgetful", unique=Unique("{key}", period=0.5))
debounced = define("debounced", debounce=Debounce(0.1, key="{key}"))
unkeyed = define("unkeyed", debounce=Debounce(0.1))
put_off = define("put_off", debounce=Debounce(HOUR, key="{key}"))
ordered = define("ordered", mutex="o-{key}", ordered=True)
ordered_once = define(
    "ordered_once", mutex="o-{key}", ordered=True, unique=Unique("{key}/{value}", period=HOUR)
)
skip = define("skip", mutex="s-{key}", on_conflict="skip")
latest = define("latest", mutex="l-{key}", on_conflict="latest")
replace = define("replace", mutex="r-{key}", on_conflict="replace")


def define_batch(name, batch, **options):
    @limited_task(app=app, name=name, bind=True, batch=batch, autoretry_for=[OSError], **options)
    def task(self, key, value):
        mark("run", value=value)
        if "outage" in value and not self.request.retries:
            raise OSError
        if "too few" in value:
            return []
        return [ValueError(each) if each == "bad" else each for each in value]

    return task


threes = define_batch("threes", Batch(3, HOUR, key="{key}"))
brief = define_batch("brief", Batch(3, 0.1, key="{key}"))
retried = define_batch("retried", Batch(2, 2, key="{key}"), default_retry_delay=0)
weighed = define_batch(
    "weighed",
    Batch(3, HOUR, key="{key}"),
    semaphore=Semaphore("weight", 10).cost(lambda value: value),
    throttle=RateLimit("requests", 2, HOUR, key="{key}"),
)
