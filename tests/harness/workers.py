"""A `celery worker` process."""

import signal

import psutil

from tests.harness.processes import Process


class Worker(Process):
    """Made by `Site.start_worker`. `kill`, `freeze`, `thaw`, `log` and more are `Process`'s."""

    def __init__(self, name, command, log_path, *, env, cwd):
        #: The node name, as in `Span.worker` and as remote control's `destination`.
        self.name = name
        super().__init__(command, log_path, env=env, cwd=cwd)

    def wait_ready(self):
        self.wait_for_log(f"{self.name} ready.", timeout=90)

    def stop(self, *, wait=True):
        """Shut down warm: running tasks finish. Returns the exit code if it waits."""
        self.signal(signal.SIGTERM)
        return self.wait() if wait else None

    def stop_cold(self, *, wait=True):
        """Shut down cold: running tasks are cancelled. Returns the exit code if it waits."""
        self.signal(signal.SIGQUIT)
        return self.wait() if wait else None

    def child_pids(self):
        """Return the ids of a prefork pool's processes."""
        return [child.pid for child in psutil.Process(self.pid).children()]

    def problems(self):
        """Return the log's lines at level ERROR and above."""
        return [
            line for line in self.log.splitlines() if ": ERROR/" in line or ": CRITICAL/" in line
        ]
