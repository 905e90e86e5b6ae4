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
