"""A private RabbitMQ node."""

import os
import re
import shutil
import signal
import socket
import tempfile
from pathlib import Path

from tests.harness.processes import Process, find_program, free_port
from tests.harness.waiting import wait_until

#: Names the server's program, to test on another than the first on PATH.
SERVER_VARIABLE = "ANTFLOW_TEST_RABBITMQ"


class RabbitMQ:
    """A running node. It takes seconds to start, so share it: `with RabbitMQ()` in a fixture.

    Durable queues and persistent messages last through `stop`, `kill` and `start`.
    """

    def __init__(self):
        self._program = Path(os.environ.get(SERVER_VARIABLE) or find_program("rabbitmq-server"))
        self._path = _path_with_erlang(self._program)
        self.port = free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="antflow-rabbitmq-"))
        self.process = None
        epmd_port = free_port()
        self._env = self._configure(epmd_port)
        # Left to Erlang, the port mapper would listen everywhere and outlive the node.
        self._epmd = Process(
            [shutil.which("epmd", path=self._path), "-address", "127.0.0.1", "-port", epmd_port],
            self.directory / "epmd.log",
        )
        try:
            wait_until(lambda: _is_listening(epmd_port))
            self.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    @property
    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}//"

    def start(self):
        self.process = Process(
            [self._program],
            self.directory / "log",
            env=self._env,
            cwd=self.directory,
        )
        self.process.wait_for_log("Server startup complete", timeout=100)
        version = re.search(r"Starting RabbitMQ (\d+)", self.process.log)[1]
        assert int(version) >= 4, f"Set {SERVER_VARIABLE} to RabbitMQ 4, as `scripts/test` does."

    def stop(self):
        self.process.signal(signal.SIGTERM)
        self.process.wait(60)
        self.kill()

    def kill(self):
        self.process.kill()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        if self.process:
            self.kill()
        self._epmd.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _configure(self, epmd_port):
        files = {
            "rabbitmq.conf": f"listeners.tcp.1 = 127.0.0.1:{self.port}\n",
            "rabbitmq-env.conf": "",
            "enabled_plugins": "[].\n",
        }
        for name, text in files.items():
            (self.directory / name).write_text(text)
        return {
            **{name: value for name, value in os.environ.items() if "RABBITMQ" not in name},
            "PATH": self._path,
            "HOME": str(self.directory),
            "ERL_EPMD_PORT": str(epmd_port),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": "tests@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.directory / "advanced.config"),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "rabbitmq-env.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_PID_FILE": str(self.directory / "pid"),
            # Idle schedulers would otherwise spin, and starve the workers on a small machine.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "+sbwt none +sbwtdcpu none +sbwtdio none "
                "-kernel inet_dist_use_interface {127,0,0,1}"
            ),
        }


def _path_with_erlang(program):
    """conda installs Erlang in the same prefix as RabbitMQ, which need not be on PATH."""
    beside = [it / "bin" for it in program.resolve().parents if (it / "bin" / "erl").exists()]
    return os.pathsep.join(map(str, [*beside[:1], os.environ["PATH"]]))


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
