"""The specification can fail: it finds the known faults of an earlier store, from git history."""

import subprocess
import sys

import pytest

from tests.harness import RedisServer
from tests.harness.pages import REPOSITORY
from tests.store import format_1
from tests.store.spec.playing import play
from tests.store.spec.worlds import CROWDED, FEATURES, draw_world

pytestmark = pytest.mark.slow

CROWD_OF_KEYS, CROWD_OF_SLOTS = [0], [2 * CROWDED]
ANY = [seed for seed in range(300) if seed % CROWDED]


@pytest.fixture(scope="module")
def play_faulty(tmp_path_factory):
    sources = format_1.script_sources(tmp_path_factory.mktemp("faulty"))

    def use_faulty_lua(rig):
        vars(rig.store).update(format_1.store_methods(rig, sources))

    with RedisServer() as server:
        yield lambda world: play(server.url, world, use_faulty_lua)


@pytest.mark.parametrize(
    ("rule", "features", "seeds"),
    [
        ("old work after new", "latest queues", ANY),
        ("a retry keeps its key", "unique retry priority", ANY),
        ("a woken call takes a new turn", "bucket snooze", ANY),
        ("waits in vain", "", CROWD_OF_KEYS),
        ("deliveries", "", CROWD_OF_SLOTS),
        ("pause", "mutex snooze pause", ANY),
        ("wrongly too costly", "semaphore cost resize", ANY),
        ("lost by merging", "unique", ANY),
        ("rate", "strict", ANY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_known_fault_is_found(play_faulty, rule, features, seeds):
    without = set(FEATURES) - set(features.split())
    worlds = (draw_world(seed, without) for seed in seeds)
    suitable = (world for world in worlds if len(world.features) == len(features.split()))
    assert any(play_faulty(world).rule == rule for world in suitable)


def test_the_oracle_imports_nothing_from_the_package():
    program = "import sys, tests.store.spec.oracle; assert 'celery_antflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, check=True)
