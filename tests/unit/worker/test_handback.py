"""A worker that waits for older ones offers them each limited message, but not without end."""

from celery_antflow.worker.intake.handback import Handback


def test_a_message_that_comes_back_is_kept_until_the_next_round():
    handback = Handback()
    assert handback.begin_offer("a", 100)
    handback.catch_up(100.1)
    assert handback.pause_ends
    handback.catch_up(101)
    assert not handback.begin_offer("a", 101) and not handback.pause_ends
    assert handback.begin_offer("b", 102)
    handback.catch_up(handback.round_ends)
    assert not handback.round_ends
    assert handback.begin_offer("a", 131) and handback.begin_offer("b", 131)
