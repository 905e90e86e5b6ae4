"""Plays many seeds, and prints the shortest history that it can find for each broken rule."""

import argparse
import itertools
import time
from collections import defaultdict
from dataclasses import replace

from tests.harness import RedisServer
from tests.store.spec.playing import play
from tests.store.spec.worlds import FEATURES, draw_world


def shorten(url, outcome, seconds):
    """Leave out ever smaller runs of steps, for as long as the same rule is broken."""
    end = time.monotonic() + seconds
    run = len(outcome.world.steps)
    while True:
        run, before = max(1, run // 2), outcome
        for start in reversed(range(0, len(outcome.world.steps), run)):
            if time.monotonic() > end:
                return outcome
            steps = outcome.world.steps
            attempt = play(url, replace(outcome.world, steps=steps[:start] + steps[start + run :]))
            if attempt.rule == outcome.rule:
                outcome = attempt
        if run == 1 and outcome is before:
            return outcome


def seeds_in(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.store.spec", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seeds_in, help="such as 17, or 0-999")
    parser.add_argument("--without", nargs="+", default=(), choices=FEATURES, metavar="FEATURE")
    parser.add_argument("--seconds", type=float, default=20, help="for shortening each history")
    parser.add_argument("--show", type=int, default=1, help="histories to print for each rule")
    options = parser.parse_args()
    seeds, failures = list(itertools.chain(*options.seeds)), defaultdict(list)
    with RedisServer() as server:
        for seed in seeds:
            outcome = play(server.url, draw_world(seed, options.without))
            if outcome.rule:
                failures[outcome.rule].append(outcome)
                print(f"Seed {seed}: {outcome.rule}", flush=True)
        for outcomes in failures.values():
            for outcome in sorted(outcomes, key=lambda outcome: outcome.length)[: options.show]:
                print(shorten(server.url, outcome, options.seconds).report, end="\n\n", flush=True)
    for rule, outcomes in failures.items():
        print(f"{rule}: seeds {' '.join(str(outcome.world.seed) for outcome in outcomes)}")
    print(f"{sum(map(len, failures.values()))} of {len(seeds)} histories broke a rule.")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
