"""The README's example and the quickstart, as they are printed, on a private Redis."""

import subprocess
import sys

import pytest

from tests.harness import Worker
from tests.harness.pages import examples


@pytest.fixture
def start_shop(make_site, closing):
    site = make_site("plain")

    def start(page):
        source = examples(page)[0].replace("redis://localhost:6379/0", site.redis.url)
        assert "localhost" not in source
        (site.directory / "shop.py").write_text(source)
        command = [sys.executable, "-m", "celery", "-A", "shop", "worker", "-c4", "-linfo", "-nw@t"]
        options = {"env": site.env(), "cwd": site.directory}
        worker = closing(Worker("w@t", command, site.directory / "shop.log", **options))
        worker.wait_ready()

        def run(script):
            done = subprocess.run(
                [sys.executable, "-c", script],
                **options,
                text=True,
                capture_output=True,
                check=False,
            )
            assert done.returncode == 0, done.stderr
            return done.stdout

        return worker, run

    return start


DEPLOY_WHILE_PROD_IS_TAKEN = """
from celery_antflow import mutex, status
from shop import app, deploy

app.conf.antflow_send_timeout = 30  # so that a slow machine does not fall back on the broker
with mutex("deploy-prod"):
    print(status(deploy.delay("1.0").id).message)
    deploy("1.0", env="staging")
"""


def test_the_readmes_example_has_a_mutex_for_each_env(start_shop):
    worker, run = start_shop("README.md")
    printed = run(DEPLOY_WHILE_PROD_IS_TAKEN)
    assert printed == "Waiting for mutex deploy-prod\nDeploying 1.0 to staging\n"
    worker.wait_for_log("Deploying 1.0 to prod")


@pytest.mark.slow
def test_the_quickstart_prints_what_it_says(start_shop):
    _, run = start_shop("docs/quickstart.md")
    session = examples("docs/quickstart.md", "pycon")[0]
    script = f"import doctest; doctest.run_docstring_examples({session!r}, {{}}); print('over')"
    assert run(script) == "over\n"
