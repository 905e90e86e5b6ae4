"""The specification can fail: it finds the known faults of an earlier store, from git history."""

import json
import subprocess
import sys

import pytest

from tests.harness import RedisServer
from tests.harness.pages import REPOSITORY
from tests.store.spec.playing import play
from tests.store.spec.worlds import CROWDED, FEATURES, draw_world

pytestmark = pytest.mark.slow

FAULTY_COMMIT = "21fe3cd"
ITS_NAMES = {
    '"timeout":': '"patience":',
    '"timeout_fate":': '"impatient":',
    '"acks_late":': '"late":',
    '"copy_window":': '"unacked":',
    '"place":true': '"keep":true',
    '"ordered":': '"merge_key":',
}
CROWD_OF_KEYS, CROWD_OF_SLOTS = [0], [2 * CROWDED]
ANY = [seed for seed in range(300) if seed % CROWDED]


@pytest.fixture(scope="module")
def play_faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    archive = subprocess.check_output(
        ["git", "archive", FAULTY_COMMIT, "celery_antflow"], cwd=REPOSITORY
    )
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    program = (
        "import json; from celery_antflow.store.redis.lua import script, script_names; "
        "print(json.dumps({name: script(name).source.decode() for name in script_names()}))"
    )
    sources = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=folder))

    def use_faulty_lua(rig):
        store = rig.store
        root = f"antflow:{{{store.settings.namespace}}}:"

        def run(script, arguments, *payloads):
            text = json.dumps(arguments, separators=(",", ":"))
            for ours, theirs in ITS_NAMES.items():
                text = text.replace(ours, theirs)
            return store.client.evalsha(hashes[script], 1, f"{root}meta", rig.now, text, *payloads)

        def run_in_its_shape(script, arguments, *payloads):
            if script != "send":
                return run(script, arguments, *payloads)
            # Its script takes one call, and answers for that alone.
            (call,) = arguments["calls"]
            joined = json.loads(run(script, {"call": call}, *payloads))
            return json.dumps(joined and {call["id"]: joined})

        store.run, store.key = run_in_its_shape, lambda name: f"{root}1:{name}"

    with RedisServer() as server:
        hashes = {name: server.client.script_load(source) for name, source in sources.items()}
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
