"""Finding a call or a limit by what an operator knows of it."""

import uuid

import pytest

from celery_antflow import ConfigurationError, control, install, limited_task
from celery_antflow.monitor.flower import limit_groups
from celery_antflow.monitor.queries import overview_of
from celery_antflow.store.phrase import Phrase
from tests.workers.monitor.parking import mutex, semaphore

KEYS = ["bob@example.com", "we[ir]d", "Émile", "Ждан", "日本", 'a/"b"', "50%*?", "back\\slash"]
TYPED = [*zip(KEYS, KEYS, strict=True), ("émile", "Émile"), ("ждАН", "Ждан"), ("BOB@E", KEYS[0])]


@pytest.fixture
def export(app):
    install(app)

    @limited_task(app=app, name="shop.export", shared=False, concurrency=1, send_to="store")
    def export(tenant, **options):
        pass

    return export


def found(app, text, **filters):
    return [call.task_id for call in control.list(search=text, app=app, **filters)]


def test_a_call_is_found_by_its_id_name_or_arguments_and_shows_them(app, export, run):
    acme, globex = export.delay("acme", full=True), export.delay("globex")
    [call] = control.list(search="ACME", app=app)
    assert (call.task_id, call.args, call.kwargs) == (acme.id, "('acme',)", "{'full': True}")
    assert found(app, "'full': true") == [acme.id]
    assert found(app, globex.id) == found(app, globex.id[:13]) == [globex.id]
    assert sorted(found(app, "shop.exp")) == sorted([acme.id, globex.id])
    assert found(app, "initech") == found(app, str(uuid.uuid4())) == []
    assert run("list", "--search=acme").stdout.endswith("('acme',) {'full': True}\n")
    assert "('globex',)" in run("why", globex.id).stdout


def test_only_what_a_listing_shows_can_be_found(app, export):
    export.apply_async(["s3cret"], argsrepr="(hidden)", headers={"note": "private"})
    assert [call.args for call in control.list(search="hidden", app=app)] == ["(hidden)"]
    assert not any(found(app, text) for text in ("s3cret", "private", "route", "argsrepr"))


def test_the_store_offers_no_call_for_a_word_that_only_its_own_records_use(app, export):
    export.delay("acme")
    for word in ("route", "task_id", "origin"):
        assert not list(overview_of(app).candidate_ids(Phrase(word)))


def test_a_key_is_found_as_it_is_typed(app, gate):
    gate.enter_each({str(n): [semaphore("user", 1, key)] for n, key in enumerate(KEYS)})
    for typed, key in TYPED:
        assert found(app, typed) == [str(KEYS.index(key))], typed
        assert [it.id for it in limit_groups.search(app, typed)] == [semaphore("user", 1, key).id]
    assert found(app, "user[bob@ex") == found(app, r"user[bob\@example.com]") == ["0"]


def test_an_argument_is_found_as_it_is_typed(app, export):
    ids = {key: export.delay(key).id for key in KEYS}
    for typed, key in TYPED:
        assert found(app, typed) == [ids[key]], typed


def test_a_call_is_found_by_a_key_that_it_has_yet_to_reach_and_by_its_fair_key(app, gate):
    control.pause("mutex:m", app=app)
    gate.enter("a", mutex("m"), semaphore("tenant", 1, "acme"))
    gate.enter("b", mutex("m"), fair={"key": "globex", "weight": 1})
    assert (found(app, "acme"), found(app, "globex")) == (["a"], ["b"])


def test_a_search_combines_with_a_state_a_limit_and_pages(app, gate):
    gate.enter("s", mutex("acme-asleep"), slots=1)
    gate.leave("s", "snooze", delay=3_600_000)
    gate.enter("abc", mutex("acme-busy"), slots=1)
    gate.enter("x", mutex("other"), slots=1)
    assert found(app, "acme") == list("sabc")
    assert found(app, "acme", offset=1, count=2) == list("ab")
    assert found(app, "acme", limit="mutex:acme-busy") == list("abc")
    for state, expected in {"running": "a", "pending": "bc", "snoozed": "s", "failed": ""}.items():
        assert found(app, "acme", state=state) == list(expected)


def test_long_messages_are_read_a_few_at_a_time(app, export):
    ids = [export.delay(f"tenant-{n}", blob="x" * 3_000_000).id for n in range(4)]
    assert sorted(found(app, "tenant-")) == sorted(ids)
    assert {call.args for call in control.list(app=app)} == {f"('tenant-{n}',)" for n in range(4)}


def test_a_search_goes_through_every_step_of_its_scan(app, gate):
    for start in range(0, 1500, 250):
        gate.enter([f"call-{n}" for n in range(start, start + 250)], mutex("m"))
    assert sorted(found(app, "00", count=1000)) == sorted(
        f"call-{n}" for n in range(1500) if "00" in str(n)
    )


@pytest.mark.parametrize("text", [5, "\udcff", "x" * 2000])
def test_a_bad_search_is_refused(app, text):
    with pytest.raises(ConfigurationError, match="The text to search for"):
        control.list(search=text, app=app)
