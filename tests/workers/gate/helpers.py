import contextlib

from celery_antflow import status
from tests.harness import wait_until


def message_of(result):
    found = status(result.id)
    return found and found.message


def wait_in_line(*results):
    """Wait until the store has these calls, and none of them has started."""
    for result in results:
        wait_until(lambda result=result: getattr(status(result.id), "state", None) == "pending")
    return results[0]


def hold_mutex(site, task=None, **options):
    """Start a call that keeps the mutex `m` until the latch `holder` opens."""
    result = (task or site.tasks.locked).apply_async(("holder",), {"wait": "holder"}, **options)
    site.wait_for_spans(1, n="holder")
    return result


def final_state(result):
    wait_until(result.ready)
    return result.state


@contextlib.contextmanager
def monitor(site):
    """Follow the events as Flower does. Yields `wait_for(result, state)`, to get a task."""
    known = site.app.events.State()
    with site.app.connection() as connection:
        receiver = site.app.events.Receiver(connection, handlers={"*": known.event})
        with receiver.consumer_context(wakeup=False) as (link, *_):

            def listen_until(condition):
                def listen():
                    with contextlib.suppress(TimeoutError):
                        link.drain_events(timeout=0.05)
                    return condition()

                wait_until(listen, interval=0)

            def wait_for(result, state):
                listen_until(lambda: getattr(known.tasks.get(result.id), "state", None) == state)
                return known.tasks[result.id]

            # On Redis the subscription begins at the first read.
            with site.app.events.default_dispatcher() as probe:
                listen_until(lambda: probe.send("worker-heartbeat") or known.event_count)
            yield wait_for
