"""Short rounds of chaos, on the product and on copies of it that are broken on purpose."""

import shutil
from pathlib import Path

import pytest

import celery_antflow
from tests.chaos.checker.limits import SIZES
from tests.chaos.driver import run_round
from tests.chaos.faults import WEIGHTS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PATHS = (
    "calls sent to the store",
    "sends that joined a call",
    "poison calls",
    "calls that were revoked",
    "calls that were replaced",
    "runs in the order of a key",
    "failed calls sent again",
)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_every_promise_holds_through_each_kind_of_fault(broker):
    verdict = run_round(seed=1, calls=2400, faults=len(WEIGHTS), broker=broker)
    assert not verdict.violations, str(verdict)
    assert verdict.faults.keys() >= WEIGHTS.keys()
    assert verdict.counts["calls"] + verdict.counts["sends that joined a call"] >= 2400
    for path in PATHS:
        assert verdict.counts[path], str(verdict)
    for kind in ("mutex", "counted", "db", "gpu"):
        assert verdict.peaks[kind] == SIZES[kind], str(verdict)


# Each is a file of the Lua, and what is added to its end.
NEVER_RELEASES = "core/permits.lua", "function Permits.release_all() end"
RELEASES_AT_THE_START = (
    "core/admission.lua",
    """
    local start = Admission.start
    function Admission.start(tx, call, lease)
      start(tx, call, lease)
      if not call.hold and not call.item then Permits.release_all(tx, call) end
    end
    """,
)
NEVER_RENEWS = (
    "workers/lease.lua",
    """
    function Lease.renew(tx, lease) tx:run('ZADD', 'leases', 'NX', tx.now + lease.ttl, lease.id) end
    """,
)


@pytest.mark.parametrize(
    ("damage", "rules"),
    [
        pytest.param(NEVER_RELEASES, {"every call ends", "no keys left"}, id="no release"),
        pytest.param(RELEASES_AT_THE_START, {"no limit passed"}, id="early release"),
        pytest.param(NEVER_RENEWS, {"a healthy call keeps its permits"}, id="no renewal"),
    ],
)
def test_the_checker_catches_a_broken_build(damage, rules):
    def break_a_copy(site):
        # Workers start in the site's folder, which so comes first on their path.
        copy = site.directory / "celery_antflow"
        shutil.copytree(Path(celery_antflow.__file__).parent, copy)
        file, text = damage
        with (copy / "store/lua" / file).open("a") as lua:
            lua.write(f"\n{text}\n")

    small = {"pools": ["prefork", "threads"], "without": ["poison"], "lease": 3, "patience": 8}
    verdict = run_round(seed=1, calls=200, faults=0, prepare=break_a_copy, **small)
    assert rules <= verdict.violations.keys(), str(verdict)
