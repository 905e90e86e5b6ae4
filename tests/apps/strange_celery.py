"""An app on a Celery that lacks the attribute named by `REMOVE`, as a later release might."""

import os
import pkgutil

from tests.harness import make_app

if removed := os.environ.get("REMOVE"):
    owner, _, name = removed.rpartition(".")
    delattr(pkgutil.resolve_name(owner), name)

app = make_app()
