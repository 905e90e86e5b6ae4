"""Celery signals that this package sends."""

from celery.utils.dispatch import Signal

#: Sent in a worker's main process when a call joins a limit's line. The sender is the task's name.
task_blocked = Signal(name="task_blocked", providing_args={"task_id", "reason", "limit", "message"})
