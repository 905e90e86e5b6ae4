"""One app with its own broker, store, workers, spans and latches."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import ClassVar

from celery import _state

from celery_antflow.settings import Settings
from tests.harness.apps import SETTINGS_VARIABLE, SITE_VARIABLE, WORKER_VARIABLE, import_afresh
from tests.harness.latches import ALL_OPEN
from tests.harness.leaks import leaked_keys
from tests.harness.pages import REPOSITORY
from tests.harness.redis_server import RedisServer
from tests.harness.release import RELEASE_VARIABLE, install_release
from tests.harness.spans import read_spans
from tests.harness.waiting import TIMEOUT, wait_until
from tests.harness.workers import Worker


class Site:
    """Runs the app in `tests/apps/<name>.py`. Use it in a `with`, or through `make_site`.

    Its own server, `site.redis`, is the broker, the result backend and so the store. Keyword
    arguments are Celery settings that JSON can carry. To break the store but not the broker, give
    it a server of its own: `antflow_store_url=make_redis().url`.

    While it is open, its app is Celery's current app, and `span` and `latch` belong to it. Of two
    open sites, that holds for the newer.
    """

    open_sites: ClassVar[list["Site"]] = []

    def __init__(self, name, **settings):
        import pytest  # Workers load this module too, and start sooner without pytest.

        self.module_name = name if "." in name else f"tests.apps.{name}"
        self.workers = []
        with contextlib.ExitStack() as stack:
            self.directory = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="antflow-site-"))
            )
            # Beside another broker, a worker refuses to inherit a store that keeps nothing.
            on_redis = settings.get("broker_url", "redis").startswith(("redis", "sentinel"))
            keeps = {} if on_redis else {"appendonly": "yes", "appendfsync": "no"}
            self.redis = stack.enter_context(RedisServer(**keeps))
            self.settings = {
                "broker_url": self.redis.url,
                "result_backend": self.redis.url,
                "broker_connection_retry_on_startup": True,
                # Celery's 4 s for a child to start is too little on a loaded machine.
                "worker_proc_alive_timeout": 60,
                **settings,
            }
            self._begin_test()
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setenv(SITE_VARIABLE, str(self.directory))
            patch.setenv(SETTINGS_VARIABLE, json.dumps(self.settings))
            stack.callback(_state._set_current_app, _state._tls.current_app)
            #: The app module.
            self.tasks = import_afresh(self.module_name)
            self.app = self.tasks.app
            self.app.set_current()
            # Threads that a test starts have no current app, and use the default one.
            patch.setattr(_state, "default_app", self.app)
            stack.callback(self._close_app)
            self.open_sites.append(self)
            stack.callback(self.open_sites.remove, self)
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type:
            for title, log in self.logs():
                print(f"--- {title} ---\n{log}")
        self._stack.close()

    def start_worker(
        self,
        *flags,
        pool="prefork",
        concurrency=2,
        queues=None,
        name=None,
        settings=None,
        env=None,
        mingle=False,
        released=False,
        wait=True,
    ):
        """Start a worker and wait until it is ready. It is killed when the site closes.

        `flags` go to `celery worker`. `settings` and `env` add to the site's, for this worker.
        With `released=True` it runs the released package in place of the checkout's.
        For a worker that should refuse to start, pass `wait=False`, then see `wait()` and `log`.
        """
        number = len(self.workers) + 1
        name = f"{name or f'w{number}'}@test"
        if pool == "asyncio":  # Celery's -P takes only the names of its own pools.
            settings = {"worker_pool": "celery_antflow:AsyncioPool", **(settings or {})}
        else:
            flags = ("-P", pool, *flags)
        command = self.celery_command(
            "worker", "--loglevel=INFO", "-n", name, "-c", str(concurrency), *flags
        )
        if queues:
            command += ["-Q", queues if isinstance(queues, str) else ",".join(queues)]
        if not mingle:
            command += ["--without-mingle", "--without-gossip"]
        worker = Worker(
            name,
            command,
            self.directory / f"worker-{number}.log",
            env={
                **self.env(released=released, **settings or {}),
                WORKER_VARIABLE: name,
                **(env or {}),
            },
            cwd=self.directory,
        )
        self.workers.append(self._stack.enter_context(worker))
        if wait:
            worker.wait_ready()
        return worker

    def start_workers(self, count, *flags, **options):
        """Start several like workers side by side."""
        workers = [self.start_worker(*flags, **options, wait=False) for _ in range(count)]
        for worker in workers:
            worker.wait_ready()
        return workers

    def wait_until_workers_answer(self):
        """A worker logs that it is ready a little before it listens for remote control."""
        for worker in self.workers:
            worker.wait_ready()
            wait_until(lambda name=worker.name: self.app.control.ping([name], timeout=0.5))

    def stop_workers(self):
        """Shut down every living worker, warm."""
        for worker in self.workers:
            worker.stop(wait=False)
        for worker in self.workers:
            worker.wait()

    @functools.cached_property
    def release(self):
        """The folder that holds the released package and its docs."""
        folder = self.directory / "release"
        install_release(folder)
        return folder

    def env(self, *, released=False, **settings):
        """Return the environment in which another process finds this site."""
        release = str(self.release) if released else None
        return {
            **os.environ,
            **({RELEASE_VARIABLE: release} if released else {}),
            SITE_VARIABLE: str(self.directory),
            SETTINGS_VARIABLE: json.dumps({**self.settings, **settings}),
            "PYTHONPATH": os.pathsep.join(
                filter(None, [release, str(REPOSITORY), os.environ.get("PYTHONPATH")])
            ),
            "PYTHONUNBUFFERED": "1",
            "C_FORCE_ROOT": "1",
        }

    def celery_command(self, *arguments):
        return [sys.executable, "-m", "celery", "-A", f"{self.module_name}:app", *arguments]

    def run_celery(self, *arguments, timeout=60):
        """Run `celery -A <app> ...` to its end, and return the `CompletedProcess`."""
        return subprocess.run(
            self.celery_command(*arguments),
            env=self.env(),
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )

    def call(self, function, *arguments, released=False, timeout=90):
        """Call a module's function in a new process, as a client of this site.

        JSON carries its arguments and its value. With `released=True` it runs the released package.
        """
        target = f"{function.__module__}:{function.__name__}"
        client = subprocess.run(
            [sys.executable, "-m", "tests.harness.client", target, json.dumps(arguments)],
            env=self.env(released=released),
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        assert client.returncode == 0, f"{target} failed:\n{client.stderr}"
        return json.loads(client.stdout.splitlines()[-1])

    def spans(self, name=None, /, **fields):
        """Return the `Spans` that this test has logged so far, with this name and these fields."""
        spans = read_spans(self._test_directory).where(**fields)
        return spans if name is None else spans.where(name=name)

    def wait_for_spans(self, count, name=None, /, *, finished=False, timeout=TIMEOUT, **fields):
        """Wait until at least `count` such spans have started, or finished, and return them."""
        __tracebackhide__ = True

        def found():
            spans = self.spans(name, **fields)
            return spans.finished() if finished else spans

        wait_until(
            lambda: len(found()) >= count,
            timeout,
            message=lambda: (
                f"Wanted {count} of {name} {fields}, got {len(found())}: {found()[:20]}"
            ),
        )
        return found()

    def assert_no_leaks(self, *, leases_held=None, timeout=15):
        """Wait until the store has only the keys that an idle namespace may keep.

        Leases' keys pass while a worker lives, or if `leases_held` says that someone has one.
        """
        __tracebackhide__ = True
        if leases_held is None:
            leases_held = any(worker.alive for worker in self.workers)
        settings = Settings.from_app(self.app)

        def leaks():
            return leaked_keys(settings, leases_held=leases_held)

        wait_until(
            lambda: not leaks(), timeout, message=lambda: f"Left: {leaks()[:20]}", interval=0.1
        )

    def logs(self):
        """Return a title and the end of the log for each worker."""
        return [(f"log of {worker.name}", worker.log[-12_000:]) for worker in self.workers]

    def reset(self):
        """Let go of all that waits at a latch, and start with no spans and closed latches."""
        (self._test_directory / ALL_OPEN).touch()
        self._begin_test()

    def _begin_test(self):
        self._test_directory = Path(tempfile.mkdtemp(prefix="test-", dir=self.directory))
        link = self.directory / "next"
        link.symlink_to(self._test_directory)
        link.replace(self.directory / "current")

    def _close_app(self):
        # A result that is collected later would unsubscribe, and retry for long on a dead server.
        consumer = getattr(self.app._backend, "result_consumer", None)
        if getattr(consumer, "_pubsub", None):
            consumer.stop()
            consumer._pubsub = None
        self.app.close()
