"""Runs the chosen rows, prints their tables, and saves those and a chart."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import platform
import subprocess
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks import chart, page, rows
from benchmarks.figures import Effort
from benchmarks.results import Result, load_results
from tests.harness.pages import REPOSITORY
from tests.harness.redis_server import server_program

_PACKAGES = ("celery", "redis", "antflow", "dramatiq", "limits", "pydocket", "taskiq")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    names = f"{', '.join(rows.NAMES)}; only if named: {', '.join(rows.ON_REQUEST)}"
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {names}")
    parser.add_argument("--rounds", type=int, default=Effort.rounds, help="default: %(default)s")
    parser.add_argument("--scale", type=float, default=1, help="the share of the calls to make")
    parser.add_argument(
        "--output", type=Path, default="build/benchmark", help="default: %(default)s"
    )
    parser.add_argument(
        "--update-docs",
        action="store_true",
        help="run nothing, and copy the saved figures (of the named rows, if any) into docs/",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - {*rows.NAMES, *rows.ON_REQUEST}:
        parser.error(f"there is no row {min(unknown)!r}; choose from {names}")
    if arguments.rounds < 1 or not arguments.scale > 0:
        parser.error("--rounds and --scale must be above 0")
    if sys.version_info < (3, 11):
        parser.error("the benchmarks need Python 3.11 or later, since Docket does")
    return arguments


def describe_machine() -> str:
    server = subprocess.check_output([server_program(), "--version"], text=True)
    server = server.partition(" sha=")[0].replace(" server v=", " ")
    packages = [f"`{name}` {version(name)}" for name in _PACKAGES]
    cores, python = f"{os.cpu_count()} {platform.machine()} cores", platform.python_version()
    return ", ".join([cores, server, f"Python {python}", *packages])


def measure(name: str, effort: Effort) -> Result:
    began = time.monotonic()
    # In a fresh process, so that no row inherits another's memory, threads or current app.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        title, figures = process.submit(rows.run, name, effort).result()
    seconds = time.monotonic() - began
    return Result(name, title or "", describe_machine(), effort.scale, seconds, figures)


def draw(results: list[Result]) -> str:
    return chart.draw(figure for result in results for figure in result.figures)


def run(names: list[str], effort: Effort, output: Path) -> None:
    # These beat an app's settings, and would send the workers to the developer's own servers.
    for variable in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable]
    output.mkdir(parents=True, exist_ok=True)
    print(f"{describe_machine()}; rounds: {effort.rounds}, scale: {effort.scale:g}\n", flush=True)
    failed = []
    for name in names:
        try:
            result = measure(name, effort)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        else:
            result.save(output)
            print(result.report(), flush=True)
    results = load_results(output)
    (output / "figures.md").write_text("\n".join(map(Result.report, results)), encoding="utf-8")
    (output / "performance.svg").write_text(draw(results), encoding="utf-8")
    print(f"The tables and a chart are in {output}.")
    if failed:
        sys.exit(f"These rows failed: {', '.join(failed)}.")


def update_docs(names: list[str], output: Path) -> None:
    saved = [result for result in load_results(output) if result.scale == 1]
    results = [result for result in saved if result.row in names or not names]
    if not results or set(names) - {result.row for result in results}:
        command = " ".join(["scripts/benchmark", *names])
        sys.exit(f"{output} lacks figures at full scale. Run `{command}` first.")
    path = REPOSITORY / "docs" / "performance.md"
    path.write_text(page.renew(path.read_text(encoding="utf-8"), results), encoding="utf-8")
    print(f"Renewed in {path}: {', '.join(result.row for result in results)}.")
    if missing := set(rows.CHARTED) - {result.row for result in results}:
        print(f"The chart is left as it is, for lack of {', '.join(sorted(missing))}.")
    else:
        (path.parent / "images" / "performance.svg").write_text(draw(results), encoding="utf-8")


def main() -> None:
    arguments = parse_arguments()
    if arguments.update_docs:
        update_docs(arguments.rows, arguments.output)
    else:
        effort = Effort(arguments.rounds, arguments.scale)
        run(arguments.rows or list(rows.NAMES), effort, arguments.output)


if __name__ == "__main__":
    main()
