"""One round: servers, three workers, the load and the faults, then the checker."""

import contextlib
import random
import shutil
import time

from celery_antflow.settings import Settings
from tests.chaos import journal
from tests.chaos.checker import check
from tests.chaos.faults import POOL_SIZE, Machine, Saboteur, Servers, plan_faults
from tests.chaos.load import CALLS_FOR_EACH_RUN, Load
from tests.harness import RabbitMQ, RedisServer, Site
from tests.harness.leaks import leaked_keys

POOLS = ("prefork", "prefork", "threads")
#: The sender stays this many calls ahead, so that every fault meets a backlog.
BACKLOG = 600
# Only the servers' processes are killed, never the machine, so what they wrote needs no fsync.
_DURABLE = {"appendonly": "yes", "appendfsync": "no"}


def run_round(
    *, seed, calls, faults, broker="redis", lease=5, patience=40, prepare=None, keep=None, say=None
):
    """Return the checker's verdict.

    The round gives up once nothing has ended for `patience` seconds. `prepare` gets the site before
    any worker starts, `keep` is a folder for the journal and the logs, and `say` hears of progress.
    """
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(RedisServer(**_DURABLE))
        server = stack.enter_context(RedisServer(**_DURABLE) if broker == "redis" else RabbitMQ())
        site = stack.enter_context(Site("chaos", **_settings(store, server, lease)))
        if keep:
            stack.callback(shutil.copytree, site.directory, keep, symlinks=True, dirs_exist_ok=True)
        if prepare:
            prepare(site)
        machines = [Machine(f"m{n}", site, store, pool) for n, pool in enumerate(POOLS)]
        for machine in machines:
            stack.enter_context(machine.proxy)
            machine.start()
        for machine in machines:
            machine.wait_ready()

        plan = plan_faults(random.Random(seed), faults, machines, Servers(store, server), lease)
        load = Load(site, random.Random(seed), lease)
        _drive(site, load, calls, plan, patience, say)
        _drain(site, load, patience)
        _note_what_is_left(site, machines, lease)
        return check(
            journal.read(journal.path()),
            lease=lease,
            slots=len(POOLS) * POOL_SIZE,
            lossy_broker=broker == "redis",
        )


def _settings(store, broker, lease):
    return {
        "antflow_store_url": store.url,
        "antflow_lease": lease,
        "broker_url": broker.url,
        "broker_transport_options": {"confirm_publish": True, "visibility_timeout": 4 * lease},
        "broker_connection_max_retries": None,
        "task_publish_retry_policy": {"max_retries": 600, "interval_max": 0.5},
    }


def _drive(site, load, calls, plan, patience, say):
    """Send the calls, with the faults spread evenly among them."""
    saboteur = Saboteur()
    spacing = calls / (len(plan) + 1)
    struck, moved_at = 0, time.monotonic()
    try:
        while load.sent < calls and time.monotonic() - moved_at < patience:
            is_due = struck < len(plan) and load.sent >= (struck + 1) * spacing
            if is_due and not saboteur.is_busy(plan[struck][1]):
                saboteur.strike(*plan[struck])
                struck += 1
            elif is_due or len(load.open_calls) >= BACKLOG:
                time.sleep(0.1)
                load.collect()
                _restore_unacked(site)
                moved_at = time.monotonic() if is_due else moved_at
            else:
                if load.sent % CALLS_FOR_EACH_RUN == 0:
                    load.submit_run()
                load.send()
                moved_at = time.monotonic()
                if say and load.sent % 1000 == 0:
                    say(f"{load.sent:,} calls, {struck} faults")
    finally:
        saboteur.join()


def _drain(site, load, patience):
    left, moved_at = None, time.monotonic()
    while left != 0 and time.monotonic() - moved_at < patience:
        time.sleep(0.2)
        load.collect()
        _restore_unacked(site)
        if (now_left := len(load.open_calls) + load.open_runs()) != left:
            left, moved_at = now_left, time.monotonic()


def _restore_unacked(site):
    """Workers look for a dead peer's messages on a Redis broker only every 100 seconds."""
    if site.app.conf.broker_url.startswith("redis"):
        with site.app.pool.acquire(block=True) as connection:
            with contextlib.suppress(*connection.connection_errors):
                connection.default_channel.qos.restore_visible(num=1000, interval=1)


def _note_what_is_left(site, machines, lease):
    settings = Settings.from_app(site.app)
    # The last fault may have left a dead worker's lease for the living to reap.
    time.sleep(2 * lease)
    for machine in machines:
        if not machine.worker.alive:
            journal.write("trouble", what=f"{machine.worker.name} ended by itself")
    site.stop_workers()
    for key in leaked_keys(settings, leases_held=False):
        journal.write("left", key=key)
