import pytest

from celery_antflow import control
from tests.harness import RabbitMQ, latch, wait_until
from tests.workers.monitor.commands import start
from tests.workers.monitor.flowers import CONSOLE, limit_path, run_flower

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def broker():
    with RabbitMQ() as broker:
        yield broker


def test_flower_shows_and_steers_calls_on_rabbitmq(make_site, broker):
    site = make_site("monitored", broker_url=broker.url)
    site.start_worker("-E")
    with run_flower(site, config=CONSOLE) as flower:
        wait_until(lambda: site.tasks.plain.delay() and flower.json("/api/tasks"), interval=0.2)
        holder = site.tasks.deploy.delay("1", wait="never")
        site.wait_for_spans(1, "deploy")
        cancelled, last = site.tasks.deploy.delay("2"), site.tasks.deploy.delay("3")
        flower.wait_for(cancelled, state="PENDING", result="Waiting for mutex deploy-prod")
        assert "is cancelled" in flower.page(f"/task/{cancelled.id}").press("Cancel").text
        flower.wait_for(cancelled, state="REVOKED")
        flower.page(limit_path("mutex:deploy-prod")).press("Terminate").press("Terminate")
        flower.wait_for(holder, state="REVOKED")
        flower.wait_for(last, state="SUCCESS")

        failed = site.tasks.deliver.delay("acme", "paid")
        wait_until(lambda: control.list(state="failed", search=failed.id))
        latch("mended").open()
        flower.page("/calls?q=acme").press("Send again")
        flower.wait_for(failed, state="SUCCESS", result="'paid'")


def test_the_command_works_through_rabbitmq_and_its_restart(make_site, broker):
    site = make_site("monitored", broker_url=broker.url)
    site.start_worker()
    assert "Worker w1@test of group default" in site.run_celery("antflow", "doctor").stdout

    def is_heard(watcher, mutex):
        control.pause(f"mutex:{mutex}")
        control.execute("shop.plain", mutex=mutex)
        return "BlockedOnMutex  shop.plain" in watcher.log and f"mutex {mutex}" in watcher.log

    with start(site, "antflow", "events", "--watch") as watcher:
        wait_until(lambda: is_heard(watcher, "before"), 60, interval=0.5)
        broker.restart()
        wait_until(
            lambda: is_heard(watcher, "after"), 90, interval=0.5, message=lambda: watcher.log
        )

    holder = control.execute("deploy", kwargs={"wait": "never"})
    site.wait_for_spans(1, "deploy")
    waiter = control.execute("deploy", ["2"])
    assert control.cancel(holder.id, terminate=True) == "terminating"
    assert waiter.get(timeout=30) == "deployed 2"
