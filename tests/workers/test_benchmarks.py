import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import page, rows
from benchmarks.figures import Effort, Figure, ratios
from benchmarks.results import Result, load_results
from tests.harness.pages import REPOSITORY

ROWS = (*rows.NAMES, *rows.ON_REQUEST)


def test_each_round_starts_with_another_contender():
    order = []
    Effort(rounds=3).interleave({name: lambda name=name: order.append(name) for name in "abc"})
    assert "".join(order) == "abcbcacab"


def test_a_target_is_judged_by_the_median_of_the_rounds_ratios():
    values = ratios([1, 9, 40], [2, 10, 10])
    assert Figure("x", values, "times", ("at least", 0.95)).table_row() == (
        "| x | 0.9 times | 0.5 to 4 | at least 0.95: **missed** |"
    )


def test_renewing_the_page_replaces_only_the_tables_of_the_rows_measured():
    figures = [
        Figure("Rate: ours", [10], "calls/s"),
        Figure("Rate: theirs", [5], "calls/s"),
        Figure("Memory", [3], "MiB"),
        Figure("Against it: theirs", [1, 2, 4], "times", ("at least", 3)),
    ]
    blocks = "".join(f"<!-- {name} -->\nold\n<!-- end -->\n" for name in ("machine", "a", "b"))
    assert page.renew(blocks, [Result("a", "", "2 cores", 1, 1, figures)]).splitlines() == [
        *("<!-- machine -->", "Measured with 2 cores.", "<!-- end -->", "<!-- a -->"),
        "|  | Rate | Against it |",
        "| --- | --- | --- |",
        "| ours | 10 calls/s |  |",
        "| theirs | 5 calls/s | 2 (1 to 4) |",
        "",
        *("|  | Measured |", "| --- | --- |", "| Memory | 3 MiB |"),
        *("<!-- end -->", "<!-- b -->", "old", "<!-- end -->"),
    ]


def test_the_page_has_a_place_for_every_row():
    results = [Result(name, "", "", 1, 1, [Figure("Anything", [123456])]) for name in ROWS]
    renewed = page.renew((REPOSITORY / "docs/performance.md").read_text(), results)
    assert renewed.count("| Anything | 123,456 |") == len(ROWS)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_row_runs_and_the_chart_is_drawn(tmp_path):
    options = ["--rounds", "1", "--scale", "0.002", "--output", tmp_path, *ROWS]
    subprocess.run([sys.executable, "-m", "benchmarks", *options], cwd=REPOSITORY, check=True)
    assert [result.row for result in load_results(tmp_path)] == list(ROWS)
    tables = (tmp_path / "figures.md").read_text()
    assert all(f"## {name}\n" in tables for name in ROWS)
    assert "blocking BLPOP" in ElementTree.parse(tmp_path / "performance.svg").getroot().itertext()
