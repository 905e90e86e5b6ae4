"""A private PostgreSQL server."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.harness.processes import Process, find_program, free_port
from tests.harness.waiting import wait_until


def _program(name):
    # Debian keeps the server's programs off PATH.
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), reverse=True)
    return find_program(name, *map(str, found))


class Postgres:
    """A running server on a free loopback port. Use it in a `with`."""

    def __init__(self):
        self.port = free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="antflow-postgres-"))
        data = self.directory / "data"
        as_user = []
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
            ids = [f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}"]
            as_user = [find_program("setpriv"), *ids, "--clear-groups"]
        options = [
            "--username=tests",
            "--auth=trust",
            "--no-sync",
            "--no-locale",
            "--encoding=UTF8",
        ]
        subprocess.run(
            [*as_user, _program("initdb"), *options, data], cwd=self.directory, check=True
        )
        options = ["-h", "127.0.0.1", "-p", self.port, "-k", "", "-F"]
        self.process = Process(
            [*as_user, _program("postgres"), "-D", data, *options],
            self.directory / "log",
            cwd=self.directory,
        )
        self.process.wait_for_log("ready to accept connections")
        self._admin = psycopg.connect(
            host="127.0.0.1", port=self.port, user="tests", dbname="postgres", autocommit=True
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._admin.close()
        # Its children have process groups of their own, so the server must end them itself.
        self.process.signal(signal.SIGQUIT)
        self.process.wait()
        self.process.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def create_database(self, name):
        """Return Django's settings for a new database."""
        self._admin.execute(f'CREATE DATABASE "{name}"')
        return {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": "127.0.0.1",
            "PORT": self.port,
            "USER": "tests",
            "NAME": name,
        }

    def connections(self, database):
        """Return the ids of the server processes that serve this database's clients."""
        query = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND usename = 'tests'"
        return [pid for (pid,) in self._admin.execute(query, [database])]

    def drop_connections(self, database):
        """Hang up on the database's clients, as a restart or a failover does."""
        dropped = set(self.connections(database))
        for pid in dropped:
            self._admin.execute("SELECT pg_terminate_backend(%s)", [pid])
        wait_until(lambda: dropped.isdisjoint(self.connections(database)))
