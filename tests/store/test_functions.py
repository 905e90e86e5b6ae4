"""The same Lua runs as Redis Functions where it can, and as scripts elsewhere."""

import re
from pathlib import Path

import pytest

from celery_antflow.errors import StoreUnavailable
from celery_antflow.store.redis import lua
from tests.harness.pages import REPOSITORY
from tests.harness.redis_server import skip_on_redis_6
from tests.store.rig import call, calls, mutex

LUA = Path(lua.__file__).parents[1] / "lua"
ARCHITECTURE = REPOSITORY / "docs/architecture.md"


@pytest.fixture
def server(redis_server):
    skip_on_redis_6("has no functions, so all other tests run on scripts there")
    return redis_server


def commands_used(server):
    stats = server.client.info("commandstats")
    return {
        name: stats[f"cmdstat_{name}"]["calls"] + stats[f"cmdstat_{name}"]["rejected_calls"]
        for name in ("fcall", "function|load", "evalsha")
        if f"cmdstat_{name}" in stats
    }


def pass_a_mutex_on(rig, prefix="c"):
    worker = rig.worker()
    worker.enter(*calls(2, mutex(), prefix=prefix))
    worker.finish(f"{prefix}0")
    assert list(worker.running) == [f"{prefix}1"]
    rig.assert_ends_clean()


def test_the_library_is_loaded_once_and_again_after_a_flush(server, make_rig):
    for _ in range(2):
        pass_a_mutex_on(make_rig(server.url))
    assert commands_used(server).keys() == {"fcall", "function|load"}
    assert commands_used(server)["function|load"] == 1
    server.forget_scripts()
    pass_a_mutex_on(make_rig(server.url))
    assert commands_used(server)["function|load"] == 2


@pytest.mark.parametrize("forbidden", ["-fcall", "-function"])
def test_an_acl_that_forbids_functions_is_asked_only_once(server, make_rig, forbidden):
    server.client.execute_command("ACL", "SETUSER", "default", forbidden)
    pass_a_mutex_on(make_rig(server.url))
    assert commands_used(server)["fcall"] == 1


def test_a_full_store_releases_with_scripts_and_goes_back_to_functions(server, make_rig):
    rig = make_rig(server.url)
    worker = rig.worker()
    worker.enter(*calls(2, mutex()))
    server.client.config_set("maxmemory", 1)
    worker.finish("c0")
    assert list(worker.running) == ["c1"]
    server.client.config_set("maxmemory", 0)
    server.client.config_resetstat()
    rig.assert_ends_clean()
    assert commands_used(server).keys() == {"fcall"}


def test_two_releases_keep_a_library_each(server, make_rig, monkeypatch):
    ours = lua.library()
    with monkeypatch.context() as patch:
        definitions = lua._definitions()
        patch.setattr(lua, "_definitions", lambda: f"{definitions}local other_release\n")
        theirs = lua.library.__wrapped__()
    for library in (ours, theirs, ours, theirs):
        monkeypatch.setattr(lua, "library", lambda library=library: library)
        pass_a_mutex_on(make_rig(server.url))
    assert commands_used(server)["function|load"] == 2


def test_a_call_that_fails_is_not_run_again_and_leaves_no_state(server, make_rig):
    rig = make_rig(server.url)
    process = rig.process()
    server.client.config_resetstat()
    with pytest.raises(StoreUnavailable, match=r"core/call\.lua:\d+"):
        process.hold("bad", mutex(), tags=[{}])
    assert commands_used(server) == {"fcall": 1}
    process.beat()
    assert not rig.record("bad")


def test_namespaces_that_take_turns_share_nothing(server, make_rig):
    workers = [make_rig(server.url).worker() for _ in range(2)]
    for worker in workers:
        worker.enter(call("same-id", mutex()))
    assert [list(worker.running) for worker in workers] == [["same-id"]] * 2


def test_a_namespace_that_cannot_be_read_leaves_nothing_to_the_next_call(server, make_rig):
    good, bad = make_rig(server.url), make_rig(server.url)
    worker = good.worker()
    server.client.set(f"antflow:{{{bad.store.settings.namespace}}}:meta", '{"format": 99}')
    with pytest.raises(StoreUnavailable, match="format 99"):
        bad.worker()
    worker.enter(call("c", mutex()))
    assert good.record("c")["state"] == "running"


@pytest.mark.parametrize("where", ["functions", "scripts", "memory"])
def test_an_error_names_its_file_and_line(redis_server, make_rig, where):
    rig = make_rig("memory://errors" if where == "memory" else redis_server.url)
    if where == "scripts":
        rig.store._scripts._uses_functions = False
    with pytest.raises(StoreUnavailable) as raised:
        rig.store.call("describe_limits", {"ids": [{}]})
    file, line = re.search(r"([\w/]+\.lua):(\d+)", str(raised.value)).groups()
    assert "kind .. id" in (LUA / file).read_text().splitlines()[int(line) - 1]


def test_the_docs_show_the_moves_that_the_code_allows():
    table = re.search(r"(?s)local MOVES = {(.*?)}", (LUA / "core/call.lua").read_text())[1]
    moves = {state: to.split() for state, to in re.findall(r"(\w+) = '(.*)'", table)}
    rows = re.findall(r"(?m)^\| `(\w+)` \|.*\| ((?:`\w+`,? )+)\|$", ARCHITECTURE.read_text())
    assert {state: re.findall(r"\w+", to) for state, to in rows} == moves
