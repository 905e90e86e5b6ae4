"""Where the layers above add to what the gate does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

#: A message with this header goes through the store even if its task has no limits.
STAGE_HEADER = "antflow_stage"

#: Each is given a Celery request and may amend its call's record. An error fails that call.
before_enter: list[Callable[[Any, dict[str, Any]], None]] = []
