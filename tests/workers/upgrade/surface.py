"""Describes all that a program can rely on, as a list of facts, on whichever code runs this."""

import importlib
import inspect
import re
import urllib.request
from pathlib import Path

import click
from celery import Celery
from celery.worker.control import Panel
from prometheus_client.parser import text_string_to_metric_families

import celery_antflow
from celery_antflow import ConfigurationError, control, testing

#: Users get these from the package, and never build them.
_NOT_BUILT_BY_USERS = {"Permit", "Run", "Antflow", "Held"}
_PLAIN_VALUES = (type(None), bool, int, float, str, tuple)


def describe(release):
    """Return the facts, and the arguments that each function requires.

    `release` is the release's folder. Its docs say which attributes and settings are public.
    """
    tasks = importlib.import_module("tests.apps.upgrade")
    pages = [Path(release, "README.md"), *Path(release, "docs").glob("*.md")]
    docs = "\n".join(page.read_text("utf-8") for page in pages)
    code = re.findall(r"```.*?```|`[^`]+`", docs, re.DOTALL)
    words = set(re.findall(r"\b[a-z]\w*", " ".join(code)))

    names = dict(_names(words))
    signatures = {
        name: inspect.signature(value) for name, value in names.items() if _is_called(name, value)
    }
    facts = [
        *(f"name {name}" for name in names),
        *_error_bases(names),
        *(fact for name, signature in signatures.items() for fact in _arguments(name, signature)),
        *_task_options(release),
        *_settings(tasks.app, words),
        *_flags("worker", tasks.app.user_options["worker"]),
        *_commands(),
        *(f"remote control {name}" for name in Panel.data),
        *(f"task {name}" for name in tasks.app.tasks),
        *_returned_objects(tasks, words),
        *_flower_routes(),
    ]
    required = {name: _required(signature) for name, signature in signatures.items()}
    return {"code": tasks.CODE, "facts": facts, "required": required}


def _names(words):
    for prefix, module in {"": celery_antflow, "control.": control, "testing.": testing}.items():
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{prefix}{name}", value
            if inspect.isclass(value):
                for member in words.intersection(dir(value)):
                    yield f"{prefix}{name}.{member}", getattr(value, member)


def _is_called(name, value):
    if inspect.isclass(value):
        is_ours = inspect.isfunction(value.__init__)
        return is_ours and value.__name__ not in _NOT_BUILT_BY_USERS
    return name != "testing.antflow" and (inspect.isfunction(value) or inspect.ismethod(value))


def _error_bases(names):
    for name, value in names.items():
        if inspect.isclass(value) and issubclass(value, BaseException):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__)


def _arguments(name, signature):
    for index, argument in enumerate(signature.parameters.values()):
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            yield f"{name} takes {argument.kind.description} arguments"
        if argument.kind in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {argument.name} in position {index}"
        if argument.kind in (argument.KEYWORD_ONLY, argument.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {argument.name}="
        if isinstance(argument.default, _PLAIN_VALUES):
            yield f"{name} has the default {argument.name}={argument.default!r}"


def _required(signature):
    return [
        argument.name
        for argument in signature.parameters.values()
        if argument.default is argument.empty
        and argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    ]


def _refusal(action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except ConfigurationError as error:
        return str(error)
    return ""


def _task_options(release):
    """`limited_task` passes what it does not know on to Celery, and checks its own options."""

    def function(): ...

    page = Path(release, "docs/limits.md").read_text("utf-8")
    table = page.partition("| Option |")[2].partition("\n\n")[0]
    first_column = " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
    app = Celery(set_as_current=False)
    for word in re.findall(r"`([a-z_]+)", first_column):
        options = {"app": app, "shared": False, word: object()}
        refusal = _refusal(celery_antflow.limited_task, function, **options)
        if refusal and "did you mean" not in refusal.lower():
            yield f"task option {word}"


def _settings(site_app, words):
    """A setting is still read if a bad value for it is refused by its name."""
    for word in (word for word in words if word.startswith("antflow_")):
        app = Celery(broker=site_app.conf.broker_url, set_as_current=False)
        app.conf[word] = object()
        if word in _refusal(control.limits, app=app):
            yield f"setting {word}"


def _flags(command, parameters):
    positional = [each for each in parameters if isinstance(each, click.Argument)]
    for index, argument in enumerate(positional):
        yield f"celery {command} takes an argument in position {index}"
        if not argument.required:
            yield f"celery {command} works without the argument in position {index}"
    for option in (each for each in parameters if isinstance(each, click.Option)):
        for flag in option.opts:
            yield f"celery {command} {flag}{'' if option.is_flag else ' VALUE'}"
            for choice in getattr(option.type, "choices", ()):
                yield f"celery {command} {flag} {choice}"


def _commands():
    from celery.bin.celery import celery

    group = celery.get_command(click.Context(celery), "antflow")
    yield from _flags("antflow", group.params)
    for name, command in group.commands.items():
        yield f"celery antflow {name}"
        yield from _flags(f"antflow {name}", command.params)


def _returned_objects(tasks, words):
    """The fields of what the package returns are also those that `--json` prints."""
    run = tasks.pipeline.submit(["item"], run_id=tasks.CODE)
    with celery_antflow.mutex("surface") as permit:
        why = control.why("mutex:surface")
        with_all_fields = {
            "call": why.limits[0].holders[0],
            "limit": control.limits()[0],
            "why": why,
            "why.limits": why.limits[0],
            "top": control.top(),
            "run stats": run.stats(),
            "stage stats": run.stats().stages["upload"],
        }
        yield from _metrics()
    for name, value in with_all_fields.items():
        yield from (f"{name} has {field}" for field in vars(value))
    with_documented_fields = {"permit": permit, "run": run, "pipeline": tasks.pipeline}
    for name, value in with_documented_fields.items():
        yield from (f"{name} has {field}" for field in words.intersection(dir(value)))


def _metrics():
    server = control.metrics(port=0)
    with urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}/metrics") as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    server.shutdown()
    for family in families:
        yield f"metric {family.name} is a {family.type}"
        for sample in family.samples:
            yield from (f"metric {family.name} has the label {label}" for label in sample.labels)


def _flower_routes():
    import flower.urls
    from tornado.web import url

    importlib.import_module("celery_antflow.flower")
    routes = [each if isinstance(each, url) else url(*each) for each in flower.urls.handlers]
    for path in ["/limits"]:
        handler = next(route.handler_class for route in routes if route.regex.match(path))
        if handler.__module__.startswith("celery_antflow"):
            yield f"Flower route {path}"
