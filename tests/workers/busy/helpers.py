from celery_antflow import status
from tests.harness import wait_until


def occupy(site, slots, **options):
    """Take this many slots with plain tasks, until the latch `slots` opens."""
    before = len(site.spans("plain", n="occupant"))
    for _ in range(slots):
        site.tasks.plain.apply_async(("occupant",), {"wait": "slots"}, **options)
    site.wait_for_spans(before + slots, "plain", n="occupant")


def in_store(results):
    return [result for result in results if status(result.id)]


def wait_until_in_store(results):
    wait_until(lambda: len(in_store(results)) == len(results))
    return results


def messages_in_broker(site, queue=None):
    """Count those that no worker has received."""
    with site.app.connection_for_read() as connection:
        name = queue or site.app.conf.task_default_queue
        if connection.transport.driver_type == "redis":
            return site.redis.client.llen(name)
        return connection.default_channel.queue_declare(name, passive=True).message_count


def priorities(site):
    """Return a low priority and an urgent one. Redis and RabbitMQ count in opposite directions."""
    return (1, 9) if site.app.conf.broker_url.startswith("amqp") else (9, 0)
