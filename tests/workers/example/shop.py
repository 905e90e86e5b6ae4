"""The example project on a private Redis, with its stand-in and real workers.

Django is never set up in the tests' own process, where its tasks would join every other app.
`shop.call` runs a function of tests/workers/example/client.py in a process that has it.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

from tests.harness import Process, RedisServer, Worker, free_port
from tests.harness.pages import REPOSITORY

EXAMPLE = REPOSITORY / "example_project"


def python_path(*folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def clean_environment(**variables):
    """Return ours, without what could lead the example to a server that we did not start."""
    prefixes = ("CELERY_", "DJANGO_", "OPENAI_", "PYTEST_", "SHOP_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    return {**kept, "PYTHONPATH": python_path(REPOSITORY), "PYTHONUNBUFFERED": "1", **variables}


class Shop:
    """Keyword arguments are Django settings, on top of the example's own."""

    def __init__(self, *stand_in_flags, **settings):
        self.workers = []
        self._stack = contextlib.ExitStack()
        with self._stack:
            self.directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self.redis = self._stack.enter_context(RedisServer())
            self._stand_in_port = free_port()
            (self.directory / "settings_under_test.py").write_text(
                f"from shop.settings import *\nglobals().update({settings!r})\n"
            )
            self.env = clean_environment(
                PYTHONPATH=python_path(REPOSITORY, EXAMPLE, self.directory),
                DJANGO_SETTINGS_MODULE="settings_under_test",
                SHOP_DATA_DIR=str(self.directory),
                TMPDIR=str(self.directory),
                SHOP_REDIS_URL=self.redis.url,
                SHOP_STAND_IN_PORT=str(self._stand_in_port),
            )
            stand_in = self.start("stand_in", *stand_in_flags)
            spawn = multiprocessing.get_context("spawn")
            self._client = self._stack.enter_context(
                ProcessPoolExecutor(1, spawn, _set_up_django, (self.env,))
            )
            self._stack.callback(os.kill, self._client.submit(os.getpid).result(), 9)
            stand_in.wait_for_log("is ready")
            self._stack = self._stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for worker in self.workers:
            print(f"--- log of {worker.name} ---\n{worker.log[-8000:]}")
        self._stack.close()

    def call(self, function, *args, **kwargs):
        return self._client.submit(_call, function, args, kwargs).result(timeout=100)

    def start(self, module, *arguments):
        """Start `python -m module`, which is killed when the shop closes."""
        command = [sys.executable, "-m", module, *arguments]
        log = self.directory / f"{module}.log"
        return self._stack.enter_context(Process(command, log, env=self.env, cwd=self.directory))

    def serve(self):
        """Start the site at `self.url`, and return its process."""
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        server = self.start("django", "runserver", "--noreload", address)
        server.wait_for_log(f"server at {self.url}", timeout=90)
        return server

    def start_workers(self, count, concurrency=4):
        started = []
        for _ in range(count):
            name = f"w{len(self.workers) + 1}@test"
            command = [sys.executable, "-m", "celery", "-A", "shop", "worker", "-l", "INFO"]
            command += ["-n", name, "-c", concurrency, "--without-mingle", "--without-gossip"]
            log = self.directory / f"{name}.log"
            started.append(Worker(name, command, log, env=self.env, cwd=self.directory))
            self.workers.append(self._stack.enter_context(started[-1]))
        for worker in started:
            worker.wait_ready()
        return started

    def stand_in(self, path="/counts", method="GET"):
        with contextlib.closing(HTTPConnection("127.0.0.1", self._stand_in_port)) as connection:
            connection.request(method, path)
            return json.load(connection.getresponse())


def _set_up_django(env):
    os.environ.clear()
    os.environ.update(env)
    sys.path += [str(EXAMPLE), env["SHOP_DATA_DIR"]]
    import django
    from django.core.management import call_command

    django.setup()
    call_command("migrate", verbosity=0)


def _call(function, args, kwargs):
    return getattr(importlib.import_module("tests.workers.example.client"), function)(
        *args, **kwargs
    )
