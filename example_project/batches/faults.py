"""Which of the service's errors pass by themselves, and how long to wait after one.

These are the rules of the `openai` client's own retries, which are switched off here because they
would get round the limits.
"""

import math
import time
from email.utils import mktime_tz, parsedate_tz

from openai import APIConnectionError, APIError, APIStatusError


def is_temporary(error: APIError) -> bool:
    if not isinstance(error, APIStatusError):
        return isinstance(error, APIConnectionError)
    # This comes as a 429 too, but it means that the account is out of credit.
    if error.code == "insufficient_quota":
        return False
    if (advice := error.response.headers.get("x-should-retry")) in ("true", "false"):
        return bool(advice == "true")
    return error.status_code in (408, 409, 429) or error.status_code >= 500


def explanation(error: APIError) -> str:
    """The service's own words are left to the log, since they can quote part of the key."""
    if error.code == "insufficient_quota":
        return "The account is out of credit."
    status = f" with status {error.status_code}" if isinstance(error, APIStatusError) else ""
    return f"The service refused a request{status}. The worker's log has its reason."


def seconds_to_wait(error: APIError, default: float = 5) -> float:
    """Return the wait that the reply asks for, in `retry-after-ms` or else in `retry-after`."""
    if not isinstance(error, APIStatusError):
        return default
    headers = error.response.headers
    if date := parsedate_tz(headers.get("retry-after")):
        default = max(mktime_tz(date) - time.time(), 0)
    for name, per_second in ("retry-after-ms", 1000), ("retry-after", 1):
        try:
            seconds = float(headers[name]) / per_second
        except (KeyError, ValueError):
            continue
        if 0 <= seconds < math.inf:
            return seconds
    return default
