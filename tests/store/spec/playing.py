"""Plays one world in a namespace of its own."""

import uuid
from dataclasses import dataclass

import pytest

from celery_antflow.errors import StoreUnavailable
from tests.store.rig import Rig
from tests.store.spec.history import History
from tests.store.spec.worlds import World


@dataclass
class Outcome:
    world: World
    pairs_met: set
    #: The lines of its trace.
    length: int
    #: The rule that the store broke, if any, and the trace that led there.
    rule: str | None = None
    report: str = ""


def play(url, world, prepare=lambda rig: None):
    with pytest.MonkeyPatch.context() as monkeypatch:
        rig = Rig(url, uuid.uuid4().hex[:8], monkeypatch)
        prepare(rig)
        history, failure = History(rig, world), {}
        try:
            history.play()
        except (AssertionError, StoreUnavailable) as error:
            rule = getattr(error, "rule", type(error).__name__)
            failure = {"rule": rule, "report": history.report(error)}
        finally:
            rig.store.client.flushall()
            rig.store.close()
    return Outcome(world, history.pairs_met, len(history.fleet.trace), **failure)
