"""docs/testing.md, run as its readers would run it: in a project of its own, with every plug-in."""

import os
import sys
from pathlib import Path

from tests.harness import Process
from tests.harness.pages import examples
from tests.harness.redis_server import server_program


def test_every_example_passes_in_one_run(tmp_path):
    files = examples("docs/testing.md")
    for text in files:
        (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text)
    (tmp_path / "redis-server").symlink_to(server_program())
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "PYTEST_ADDOPTS": "", "C_FORCE_ROOT": "1"}
    # In this order, a worker that left its app behind as the current one would break the rest.
    order = "test_on_workers.py", "test_in_a_thread.py", "test_logic.py"
    command = sys.executable, "-m", "pytest", f"--basetemp={tmp_path / 'tmp'}", *order

    with Process(command, tmp_path / "log", env=env, cwd=tmp_path) as run:
        assert run.wait(110) == 0, run.log
    assert f"{''.join(files).count('def test_')} passed" in run.log
