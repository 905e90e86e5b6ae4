"""Runs one round of chaos, prints the checker's verdict, and exits with 1 on any violation."""

import argparse
import os
import sys
import time

from tests.chaos.driver import POOLS, run_round
from tests.chaos.faults import WEIGHTS
from tests.chaos.load import TASKS

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--calls", type=int, default=5000)
parser.add_argument("--faults", type=int, default=20)
parser.add_argument("--broker", choices=["redis", "rabbitmq"], default="redis")
parser.add_argument("--pools", nargs="+", default=POOLS, help="one for each worker; prefork first")
parser.add_argument(
    "--without",
    nargs="+",
    default=(),
    choices=[*TASKS, *WEIGHTS],
    metavar="NAME",
    help="tasks and kinds of fault to leave out, to narrow down a violation",
)
parser.add_argument("--lease", type=float, default=5)
parser.add_argument("--keep", metavar="FOLDER", help="copy the journal and the workers' logs here")
options = vars(parser.parse_args())

# These beat an app's settings, and would send the round to the developer's own servers.
for variable in [name for name in os.environ if name.startswith("CELERY_")]:
    del os.environ[variable]

start = time.monotonic()


def say(text):
    print(f"[{time.monotonic() - start:4.0f} s] {text}", flush=True)


verdict = run_round(**options, say=say)
say(f"Done.\n{verdict}")
sys.exit(bool(verdict.violations))
