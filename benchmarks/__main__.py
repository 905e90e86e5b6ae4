"""Runs the chosen rows, prints their tables, and saves those and a chart."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import platform
import subprocess
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks import chart, rows
from benchmarks.figures import TABLE_HEAD, Effort, Figure
from tests.harness.processes import find_program


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(rows.NAMES)}")
    parser.add_argument("--rounds", type=int, default=Effort.rounds, help="default: %(default)s")
    parser.add_argument("--scale", type=float, default=1, help="the share of the calls to make")
    parser.add_argument(
        "--output", type=Path, default="build/benchmark", help="default: %(default)s"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows.NAMES):
        parser.error(f"there is no row {min(unknown)!r}; choose from {', '.join(rows.NAMES)}")
    if arguments.rounds < 1 or not arguments.scale > 0:
        parser.error("--rounds and --scale must be above 0")
    return arguments


def describe_machine() -> str:
    program = find_program("redis-server", "valkey-server")
    server = subprocess.check_output([program, "--version"], text=True).partition(" sha=")[0]
    packages = [f"{name} {version(name)}" for name in ("celery", "redis", "dramatiq", "limits")]
    python = f"Python {platform.python_version()}"
    return ", ".join([f"{os.cpu_count()} cores", platform.machine(), server, python, *packages])


def main() -> None:
    arguments = parse_arguments()
    effort = Effort(arguments.rounds, arguments.scale)
    # These beat an app's settings, and would send the workers to the developer's own servers.
    for variable in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable]
    sections = [f"{describe_machine()}; rounds: {effort.rounds}, scale: {effort.scale:g}"]
    print(sections[0], flush=True)
    figures: list[Figure] = []
    for name in arguments.rows or rows.NAMES:
        # In a fresh process, so that no row inherits another's memory, threads or current app.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            title, found = process.submit(rows.run, name, effort).result()
        figures += found
        table = "\n".join([TABLE_HEAD, *(figure.table_row() for figure in found)])
        sections.append(f"\n## {name}\n\n{title}\n\n{table}")
        print(sections[-1], flush=True)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "figures.md").write_text("\n".join(sections) + "\n", encoding="utf-8")
    (arguments.output / "performance.svg").write_text(chart.draw(figures), encoding="utf-8")
    print(f"\nThe tables and a chart are in {arguments.output}.")


if __name__ == "__main__":
    main()
