import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import rows
from benchmarks.figures import Effort, Figure, ratios
from tests.harness.pages import REPOSITORY


def test_each_round_starts_with_another_contender():
    order = []
    Effort(rounds=3).interleave({name: lambda name=name: order.append(name) for name in "abc"})
    assert "".join(order) == "abcbcacab"


def test_a_target_is_judged_by_the_median_of_the_rounds_ratios():
    values = ratios([1, 9, 40], [2, 10, 10])
    assert Figure("x", values, "times", ("at least", 0.95)).table_row() == (
        "| x | 0.9 times | 0.5 to 4 | at least 0.95: **missed** |"
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_row_runs_and_the_chart_is_drawn(tmp_path):
    options = ["--rounds", "1", "--scale", "0.002", "--output", tmp_path]
    subprocess.run([sys.executable, "-m", "benchmarks", *options], cwd=REPOSITORY, check=True)
    tables = (tmp_path / "figures.md").read_text()
    assert all(f"## {name}\n" in tables for name in rows.NAMES)
    assert "blocking BLPOP" in ElementTree.parse(tmp_path / "performance.svg").getroot().itertext()
