"""The manual's links lead somewhere, and its lists agree with the code."""

import dataclasses
import re

import pytest
from celery import Celery

import celery_antflow
from celery_antflow import Stage
from celery_antflow.monitor.views import CallStatus
from celery_antflow.settings import Settings
from celery_antflow.tasks.options import ATTRIBUTES, OPTIONS
from tests.harness.pages import REPOSITORY

DOCS, PACKAGE = REPOSITORY / "docs", REPOSITORY / "celery_antflow"
PAGES = [
    *(REPOSITORY / name for name in ("README.md", "CHANGELOG.md", "example_project/README.md")),
    *sorted(DOCS.glob("*.md")),
]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def table(page, heading):
    """Return the rows of the first table with that heading over its first column."""
    _, _, *rows = re.search(rf"(?ms)^\| {heading} \|.*?\|$(?!\n\|)", prose(page))[0].splitlines()
    return [row.strip("| ").split(" | ") for row in rows]


def listed(page, heading):
    """Return the names in a table's first column."""
    cells = " ".join(row[0] for row in table(DOCS / page, heading))
    return {re.match(r"[\w:/*-]+", code)[0] for code in re.findall(r"`([^`]+)`", cells)}


def fields(cls):
    return {field.name for field in dataclasses.fields(cls) if field.init}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_link_leads_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


def test_the_index_links_to_every_page():
    index = DOCS / "README.md"
    assert set(DOCS.glob("*.md")) - {target for target, _ in links(index)} == {index}


def test_the_options_of_a_task_are_listed():
    assert listed("limits.md", "Option") == {*OPTIONS, *ATTRIBUTES}


def test_the_options_of_a_stage_are_listed():
    assert listed("pipelines.md", "Option") == fields(Stage) - {"name", "tasks"}


def test_the_settings_are_listed():
    # The asyncio pool reads `pool_threads` itself, since it also runs with no store.
    names = fields(Settings) - {"store_origin"} | {"pool_threads"}
    assert listed("settings.md", "Setting") == {f"antflow_{name}" for name in names}


def test_the_fields_of_a_status_are_listed():
    only_in_listings = {"args", "kwargs", "error", "kept_until"}
    assert listed("monitoring.md", "Field") == fields(CallStatus) - only_in_listings


def test_the_tasks_of_the_readmes_table_can_be_declared():
    app = Celery(set_as_current=False, fixups=[])
    written = re.findall(
        r"`([^`]+)`", " ".join(row[1] for row in table(REPOSITORY / "README.md", "You want"))
    )
    options = [code for code in written if code.partition("=")[0] in OPTIONS]
    assert len(options) > 8
    names = {name: getattr(celery_antflow, name) for name in celery_antflow.__all__}
    for number, code in enumerate(options):
        decorator = f"@limited_task(app=app, shared=False, lazy=False, {code})"
        function = f"def task_{number}(endpoint, branch, doc_id, tenant): ..."
        exec(f"{decorator}\n{function}", {"__name__": "shop", "app": app, **names})


def test_the_files_that_the_architecture_names_exist():
    lua = PACKAGE / "store/lua"
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.lua))`", prose(DOCS / "architecture.md"))
    folders = (REPOSITORY, PACKAGE, PACKAGE / "worker", lua)
    assert paths
    assert [path for path in paths if not any((each / path).exists() for each in folders)] == []


def test_the_layers_are_listed():
    modules = {path.stem for path in PACKAGE.glob("[a-z]*.py")}
    modules |= {f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")}
    only_for_pickles = {"calls/", "runtime/", "needs"}
    assert listed("architecture.md", "Package") == modules - only_for_pickles


def test_the_listed_keys_are_in_the_stores_code():
    files = [*PACKAGE.glob("store/lua/**/*.lua"), *PACKAGE.glob("store/*.py")]
    code = "".join(path.read_text("utf-8") for path in files)
    keys = {key.rstrip(":*") for key in listed("architecture.md", "Keys")}
    assert [key for key in keys if not re.search(rf"['\"]{key}", code)] == []
