"""The package as users get it: installed by pip, outside the checkout. Needs a package index."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.harness import Worker
from tests.harness.pages import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name != "PYTHONPATH" and not name.startswith("GIT_")
}


def run(*command, cwd, env=ENVIRONMENT):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A new repository with what a commit of the working tree would hold."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "init", cwd=folder)
    run(
        "git",
        f"--git-dir={folder / '.git'}",
        f"--work-tree={REPOSITORY}",
        "add",
        ".",
        cwd=REPOSITORY,
    )
    config = "-c", "user.name=tests", "-c", "user.email=", "-c", "commit.gpgsign=false"
    run("git", *config, "commit", "--message=Copy", cwd=folder)
    run("git", "checkout", "--", ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built from the source distribution, so that is checked too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, clone, cwd=folder)
    [path] = folder.glob("*.whl")
    return path


@pytest.fixture(params=["wheel", "git URL"])
def source(request, clone):
    return request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{clone.as_uri()}"


def test_the_wheel_has_every_file_of_the_package_and_nothing_else(wheel, clone):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert packed == set(run("git", "ls-files", "celery_antflow", cwd=clone).splitlines())
    assert {
        "celery_antflow/py.typed",
        "celery_antflow/store/lua/core/call.lua",
        "celery_antflow/store/migrations/keys.lua",
    } <= packed


def test_once_installed_it_limits_a_task_on_a_real_worker(source, tmp_path, redis_server, closing):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv, cwd=tmp_path)
    run(venv / "bin/pip", "install", "--no-compile", source, cwd=tmp_path)
    shutil.copy(Path(__file__).with_name("newcomer.py"), tmp_path)
    place = {"cwd": tmp_path, "env": {**ENVIRONMENT, "REDIS_URL": redis_server.url}}
    celery = venv / "bin/celery", "-A", "newcomer"
    command = [*celery, "worker", "-n", "new@test", "-c", "4", "-l", "INFO"]
    closing(Worker("new@test", command, tmp_path / "log", **place)).wait_ready()

    naps = json.loads(run(venv / "bin/python", "newcomer.py", **place))

    assert max(sum(start <= other[0] < end for start, end, _ in naps) for other in naps) == 2
    assert all(Path(module).is_relative_to(venv) for _, _, module in naps)
    json.loads(run(*celery, "antflow", "limits", "--json", **place))
