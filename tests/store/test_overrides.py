"""An operator's say on a limit."""

from tests.store.rig import HOUR, call, calls, rate, semaphore


def test_an_operators_size_beats_the_codes_and_is_all_that_an_idle_limit_keeps(rig):
    worker = rig.worker(slots=10)
    worker.enter(*calls(8, semaphore(2)))
    rig.override("semaphore:s", size=4)
    worker.enter(call("new code", semaphore(9)))
    assert len(worker.running) == 4
    rig.override("semaphore:s", size=1)
    worker.finish("c0", "c1", "c2")
    assert list(worker.running) == ["c3"]
    rig.finish_all()
    worker.close()
    assert rig.lasting_keys() == [f"antflow:{{{rig.store.settings.namespace}}}:meta", "overrides"]


def test_an_override_that_runs_out_lets_the_line_go_on(rig):
    worker = rig.worker()
    rig.override("semaphore:s", size=1, lasts=HOUR)
    worker.enter(*calls(3, semaphore(3)))
    rig.advance(HOUR - 1)
    assert len(worker.running) == 1
    rig.advance(1)
    assert len(worker.running) == 3
    rig.assert_ends_clean()


def test_a_value_for_one_key_beats_its_familys(rig):
    worker = rig.worker(slots=10)
    rig.override("semaphore:s", size=2)
    rig.override("semaphore:s[big]", size=3)
    worker.enter(*calls(4, semaphore(1, key="big"), prefix="big"))
    worker.enter(*calls(4, semaphore(1, key="small"), prefix="small"))
    assert list(worker.running) == ["big0", "big1", "big2", "small0", "small1"]


def test_a_paused_limit_starts_and_fails_nothing_until_it_is_resumed(rig):
    worker = rig.worker(slots=0)
    worker.enter(*calls(3, semaphore(2, cost=2)))
    rig.override("semaphore:s", paused=True)
    worker.slots = 4
    rig.process().hold("block", semaphore(2))
    rig.advance(HOUR)
    assert not rig.grants
    rig.override("semaphore:s", paused=False)
    rig.assert_ends_clean()
    assert sorted(rig.started) == ["block", "c0", "c1", "c2"]


def test_a_rate_set_below_one_spaces_calls_out_and_fails_none(rig):
    rig.override("rate:r", size=0.5)
    rig.worker().enter(*calls(3, rate(10)))
    rig.advance(3 * HOUR)
    assert (rig.started, rig.fates) == (["c0", "c1"], {})
