"""The store keeps its promises in seeded histories. ANTFLOW_TEST_SEEDS=1000 plays more of them."""

import functools
import itertools
import os

import pytest

from tests.harness import RedisServer
from tests.store.spec.playing import play
from tests.store.spec.worlds import FEATURES, draw_world

#: The seeds after the first twenty have many features, and between them make every pair meet twice.
QUICK = [*range(20), 34, 38, 44, 61, 65, 93, 99, 110, 130, 182, 243]
#: These reach what few histories do.
RARE = [
    2124,  # a call whose units were lent gives way to a more urgent one
    2320,  # a joining send raises the priority of a call that has a key and a fair turn
    2696,  # a line is found stuck while its timer is overdue
]
SEEDS = sorted({*QUICK, *RARE, *range(int(os.environ.get("ANTFLOW_TEST_SEEDS", "0")))})


@pytest.fixture(scope="module")
def outcome_of():
    with RedisServer() as server:
        yield functools.cache(lambda seed: play(server.url, draw_world(seed)))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_store_keeps_its_promises(outcome_of, seed):
    if report := outcome_of(seed).report:
        pytest.fail(report, pytrace=False)


def test_every_pair_of_features_meets_in_the_quick_histories(outcome_of):
    met = set().union(*(outcome_of(seed).pairs_met for seed in QUICK))
    pairs = itertools.combinations(FEATURES, 2)
    assert [pair for pair in pairs if frozenset(pair) not in met] == []


@pytest.mark.slow
def test_the_memory_store_keeps_the_same_promises():
    world = draw_world(1)
    del world.steps[25:]
    if report := play("memory://specification", world).report:
        pytest.fail(report, pytrace=False)
