"""What `celery -A` loads."""

import json
import os

from benchmarks.apps import CONFIG_VARIABLE, Config, make_app

app = make_app(Config(*json.loads(os.environ[CONFIG_VARIABLE])))
