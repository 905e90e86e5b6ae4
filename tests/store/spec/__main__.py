"""Plays many seeds, and prints the shortest history that it can find for each broken rule."""

import argparse
import time
from collections import defaultdict
from dataclasses import replace

from tests.harness import RedisServer
from tests.store.spec.playing import play
from tests.store.spec.worlds import FEATURES, draw_world


def shorten(url, outcome, seconds):
    """Leave out ever smaller runs of steps, for as long as the same rule is broken."""
    end = time.monotonic() + seconds
    length = len(outcome.world.steps)
    for run in [*(length >> n for n in range(1, length.bit_length())), 1]:
        for start in reversed(range(0, len(outcome.world.steps), run)):
            if time.monotonic() > end:
                return outcome
            steps = outcome.world.steps
            attempt = play(url, replace(outcome.world, steps=steps[:start] + steps[start + run :]))
            if attempt.rule == outcome.rule:
                outcome = attempt
    return outcome


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.store.spec", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--without", nargs="+", default=(), choices=FEATURES, metavar="FEATURE")
    parser.add_argument("--seconds", type=float, default=20, help="for shortening each history")
    options = parser.parse_args()
    failures = defaultdict(list)
    with RedisServer() as server:
        for seed in range(options.first, options.first + options.count):
            outcome = play(server.url, draw_world(seed, options.without))
            if outcome.rule:
                failures[outcome.rule].append(outcome)
        for outcomes in failures.values():
            shortest = min(outcomes, key=lambda outcome: outcome.length)
            print(shorten(server.url, shortest, options.seconds).report, end="\n\n", flush=True)
    for rule, outcomes in failures.items():
        print(f"{rule}: seeds {' '.join(str(outcome.world.seed) for outcome in outcomes)}")
    print(f"{sum(map(len, failures.values()))} of {options.count} histories broke a rule.")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
