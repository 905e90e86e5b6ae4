"""The docs' Python examples, as a user's own test module."""

import pytest
from celery import Celery

from celery_antflow import control, install, limited_task, task_blocked
from celery_antflow.monitor.cli import antflow as command
from tests.harness.pages import REPOSITORY, examples
from tests.workers.monitor.flowers import CONSOLE


@pytest.mark.usefixtures("antflow")
def test_the_commands_page_runs_and_covers_every_subcommand():
    [example] = examples("docs/commands.md")
    exec(example, {})
    text = (REPOSITORY / "docs" / "commands.md").read_text()
    assert {name.replace("-", "_") for name in command.commands} == set(control.__all__)
    assert all(f"`{name}(" in text for name in control.__all__)


def test_the_monitoring_page_runs(antflow, capsys):
    app, names = Celery(broker="memory://", set_as_current=False, fixups=[]), {}
    install(app)
    for example in examples("docs/monitoring.md"):
        # The tests of Flower's pages start it with that line.
        if example.strip() != CONSOLE:
            exec(example, names)
    task_blocked.send("shop.deploy", task_id="a", reason="", limit="mutex:m", message="")
    task_blocked.disconnect(names["on_blocked"])
    assert capsys.readouterr().out == "shop.deploy waits for mutex:m\n"
    assert names["describe"]("a") == "Not waiting or running"

    @limited_task(app=app, shared=False, mutex="deploy-prod")
    def deploy(): ...

    with antflow.hold("deploy-prod"):
        assert names["describe"](deploy.delay().id) == "Waiting for mutex deploy-prod"
