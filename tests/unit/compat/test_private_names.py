"""Only `compat/` reaches into Celery, kombu and billiard, and the start-up check covers it."""

import ast
import pkgutil
from pathlib import Path

import pytest

import celery_antflow
from celery_antflow import ConfigurationError
from celery_antflow.compat.check import IN_EVERY_PROCESS, IN_WORKERS, check, defines

PACKAGE = Path(celery_antflow.__file__).parent
COMPAT = sorted((PACKAGE / "compat").rglob("*.py"))
# import-linter keeps Celery out of the store.
OTHERS = sorted({*PACKAGE.rglob("*.py")} - {*COMPAT, *(PACKAGE / "store").rglob("*.py")})

LISTED = set(" ".join([*IN_EVERY_PROCESS.values(), *IN_WORKERS.values()]).split())
LIBRARIES = ("celery", "kombu", "billiard")
OF_OPENTELEMETRY = {"_tracer", "_use_span_links"}
BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
INTERNAL_MODULES = (
    "billiard.pool",
    "celery.app.trace",
    "celery.concurrency.asynpool",
    "celery.worker.state",
    "celery.worker.strategy",
)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and not name.startswith("_antflow")


def imports(nodes):
    """Return the full name of each thing imported from the three libraries, by its local name."""
    found = {}
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found |= {each.asname or each.name: prefix + each.name for each in node.names}
    return {local: full for local, full in found.items() if full.split(".")[0] in LIBRARIES}


def private_attributes(nodes):
    """Return the private names that the code uses on objects other than its own."""
    own, used = set(), set()
    for node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            own.add(node.name)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            (own if owner in ("self", "cls", "super()", "sys") else used).add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in BY_NAME:
            name = node.args[1]
            if isinstance(name, ast.Constant) and is_private(name.value):
                used.add(name.value)
    return used, own


def inherited_private_names(nodes, imported):
    """Return the private names of the libraries' classes that our subclasses use or override."""
    found = set()
    for node in nodes:
        for base in node.bases if isinstance(node, ast.ClassDef) else ():
            first, _, rest = ast.unparse(base).partition(".")
            if first in imported:
                classes = pkgutil.resolve_name(f"{imported[first]}.{rest}".rstrip(".")).__mro__
                own = filter(is_private, private_attributes(ast.walk(node))[1])
                found |= {name for name in own if any(defines(each, name) for each in classes)}
    return found


def trespasses(source, allowed=frozenset()):
    nodes = list(ast.walk(ast.parse(source)))
    imported = imports(nodes)
    used, own = private_attributes(nodes)
    found = (used - own - allowed) | inherited_private_names(nodes, imported)
    for full in imported.values():
        if any(map(is_private, full.split("."))) or full.startswith(INTERNAL_MODULES):
            found.add(full)
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            target = node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
            target = node.args[0]
        else:
            continue
        if ast.unparse(target).split(".")[0] in imported:
            found.add(f"a change to {ast.unparse(target)}")
    return found


@pytest.mark.parametrize(
    "source",
    [
        "from celery._state import get_current_app",
        "from celery import _state",
        "from celery.worker import state",
        "request._context",
        "getattr(request, '_context')",
        "from celery import Task\nclass Mine(Task):\n def _get_app(self): ...",
        "from celery import result\nclass Mine(result.AsyncResult):\n def f(self): self._cache",
        "from celery import Task\nTask.apply = mine",
        "from celery import Task\nsetattr(Task, 'apply', mine)",
    ],
)
def test_the_search_finds(source):
    assert trespasses(source)


def test_nothing_outside_compat_uses_a_private_name_or_changes_celery():
    sources = {str(path.relative_to(PACKAGE)): path.read_text() for path in OTHERS}
    # One of our modules may use a private name of another, if Celery has none like it.
    ours = set().union(*(private_attributes(ast.walk(ast.parse(it)))[1] for it in sources.values()))
    found = {
        path: trespasses(source, (ours | OF_OPENTELEMETRY) - LISTED)
        for path, source in sources.items()
    }
    assert {path: names for path, names in found.items() if names} == {}


def test_the_start_up_check_lists_every_private_name_that_compat_uses():
    used = set()
    for path in COMPAT:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        used |= private_attributes(nodes)[0]
        used |= {full.split(".")[-1] for full in imports(nodes).values()} - {"_state"}
    # The code asks whether these are there. USE_FAST_LOCALS takes `_local` away, and only a task
    # with `autoretry_for` has `_orig_run`.
    optional = {"_local", "_orig_run"}
    assert set(filter(is_private, used)) - LISTED - optional == set()


def test_this_celery_passes_the_check_and_one_that_lacks_a_name_does_not():
    check(IN_EVERY_PROCESS)
    check(IN_WORKERS)
    with pytest.raises(ConfigurationError, match=r"no kombu:Consumer._gone, celery.gone.name,"):
        check({"kombu:Consumer": "_active_tags _gone", "celery.gone": "name"})
