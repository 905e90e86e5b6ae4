"""The one file to which tasks and the driver append what they did, and when.

Times come from `time.monotonic()`, which all processes of a machine share.
"""

import json
import os
import time
from pathlib import Path

from tests.harness.apps import SITE_VARIABLE


def path():
    return Path(os.environ[SITE_VARIABLE]) / "journal"


def mark(name):
    """Return a file by which the driver and a task tell each other one thing."""
    return path().with_name(name)


def write(event, **fields):
    # One unbuffered write to a file in append mode cannot interleave with another.
    with path().open("ab", buffering=0) as file:
        file.write(json.dumps({"event": event, "at": time.monotonic(), **fields}).encode() + b"\n")


def read(file):
    with file.open("rb") as lines:
        return [json.loads(line) for line in lines]
