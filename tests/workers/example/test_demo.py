"""The demo, as `scripts/demo` runs it once all is installed."""

import contextlib
import re
import signal
import sys
from http.client import HTTPConnection

import psutil
import pytest

from tests.harness import Process, wait_until
from tests.workers.example.shop import EXAMPLE, clean_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture
def start_demo(tmp_path, closing):
    (tmp_path / "tmp").mkdir()

    def start(*flags, **variables):
        env = clean_environment(TMPDIR=str(tmp_path / "tmp"), COLUMNS="80", **variables)
        command = [sys.executable, "-m", "demo", *flags]
        return closing(Process(command, tmp_path / "log", env=env, cwd=EXAMPLE))

    return start


def descendants(demo):
    return psutil.Process(demo.pid).children(recursive=True)


def assert_all_end(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    assert len(processes) >= 12  # Redis, the stand-in, and two workers with four children each
    wait_until(lambda: not any(map(is_alive, processes)), 10)


def figures(log, label):
    return re.search(rf"^ *{label}  +(.*?) *$", log, re.MULTILINE)[1].split()


def test_it_runs_to_its_end_within_its_limits_and_leaves_nothing(
    start_demo, tmp_path, redis_server
):
    connections = redis_server.client.info()["total_connections_received"]
    demo = start_demo(CELERY_BROKER_URL=redis_server.url, SHOP_REDIS_URL=redis_server.url)
    demo.wait_for_log("Running", timeout=120)
    processes = descendants(demo)

    assert demo.wait(240) == 0, demo.log

    assert "Waiting for mutex deploy-prod" in demo.log
    assert "Waiting for concurrency slot (limit: 3)" in demo.log
    assert figures(demo.log, "Most deploys at once") == ["3", "3"]
    assert figures(demo.log, "Most in one environment") == ["1", "1"]
    by_pipeline, by_chain = map(int, figures(demo.log, "Calls refused with 429"))
    assert by_pipeline == 0 < by_chain
    assert "\x1b" not in demo.log
    assert_all_end(processes)
    assert list((tmp_path / "tmp").iterdir()) == []
    assert redis_server.client.info()["total_connections_received"] == connections


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=["Ctrl-C", "hang-up"])
def test_stopping_it_leaves_nothing(start_demo, tmp_path, number):
    demo = start_demo()
    demo.wait_for_log("Running", timeout=120)
    processes = descendants(demo)

    demo.signal(number)
    demo.signal(number)

    assert demo.wait() == 128 + number, demo.log
    assert "Traceback" not in demo.log
    assert_all_end(processes)
    assert list((tmp_path / "tmp").iterdir()) == []


def test_killing_it_leaves_no_process(start_demo):
    demo = start_demo()
    demo.wait_for_log("Running", timeout=120)
    processes = descendants(demo)

    demo.signal(signal.SIGKILL)

    assert_all_end(processes)


def test_it_serves_flower_and_the_site_on_loopback_until_it_is_stopped(start_demo):
    demo = start_demo("--flower", "--site")
    demo.wait_for_log("Ctrl-C to stop", timeout=240)
    processes = descendants(demo)

    def get(name, path=None, method="GET"):
        port, own_path = re.search(rf"{name} +http://127\.0\.0\.1:(\d+)(\S+)", demo.log).groups()
        with contextlib.closing(HTTPConnection("127.0.0.1", int(port), timeout=30)) as connection:
            connection.request(method, path or own_path)
            response = connection.getresponse()
            assert response.status == 200
            return response.read().decode()

    assert "Limits" in get("Flower")
    assert "Revoked" in get("Flower", "/api/task/revoke/some-id", "POST")
    deploys = get("The site")
    assert deploys.count(">Done</td>") == 30
    assert "deploys.tasks.deploy" in get("Flower", re.search(r"/task/[\w-]+", deploys)[0])
    assert "Finished: 22 succeeded, 2 failed" in get("The site", "/batches/")
    sockets = [each for process in processes for each in process.net_connections()]
    listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening == ["127.0.0.1"] * 4
    demo.signal(signal.SIGINT)
    demo.wait()
    assert_all_end(processes)
