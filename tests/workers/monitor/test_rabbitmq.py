import pytest

from celery_antflow import control
from tests.harness import RabbitMQ, wait_until
from tests.workers.monitor.commands import start


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_command_works_through_rabbitmq_and_its_restart(make_site, closing):
    broker = closing(RabbitMQ())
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
