"""What a visitor reads of an error. Most errors' own text may hold server paths or secrets."""

from celery.exceptions import WorkerLostError


class ExplainedError(Exception):
    """An error whose message is written for the site's visitors."""


def explain(error: object) -> str:
    if isinstance(error, ExplainedError):
        return str(error)
    if isinstance(error, WorkerLostError):
        return "Its worker's process died."
    return "Something unexpected went wrong. The worker's log has the details."
