"""One round: servers, the workers, the load and the faults, then the checker."""

import contextlib
import random
import shutil
import subprocess
import time

from celery_antflow.settings import Settings
from tests.chaos import journal
from tests.chaos.checker import check
from tests.chaos.checker.history import History
from tests.chaos.faults import Saboteur, plan_faults
from tests.chaos.load import Load
from tests.chaos.machines import POOL_SIZE, Link, Machine, Servers
from tests.harness import RabbitMQ, RedisServer, Site
from tests.harness.leaks import leaked_keys

POOLS = ("prefork", "prefork", "threads", "asyncio")
#: The sender stays this many calls ahead, so that every fault meets a backlog.
BACKLOG = 600
# Only the servers' processes are killed, never the machine, so what they wrote needs no fsync.
_DURABLE = {"appendonly": "yes", "appendfsync": "no"}


def run_round(
    *,
    seed,
    calls,
    faults,
    broker="redis",
    pools=POOLS,
    without=(),
    lease=5,
    patience=40,
    prepare=None,
    keep=None,
    say=None,
):
    """Return the checker's verdict.

    `without` names tasks and kinds of fault to leave out.

    The round gives up once nothing has ended for `patience` seconds. `prepare` gets the site before
    any worker starts, `keep` is a folder for the journal and the logs, and `say` hears of progress.
    """
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(RedisServer(**_DURABLE))
        server = stack.enter_context(RedisServer(**_DURABLE) if broker == "redis" else RabbitMQ())
        sender = Link(store)
        stack.enter_context(sender.proxy)
        site = stack.enter_context(Site("chaos", **_settings(sender.proxy, server, lease)))
        if keep:
            stack.callback(shutil.copytree, site.directory, keep, symlinks=True, dirs_exist_ok=True)
        if prepare:
            prepare(site)
        machines = [Machine(f"m{n}", site, store, pool) for n, pool in enumerate(pools)]
        for machine in machines:
            stack.enter_context(machine.proxy)
            machine.start()
        for machine in machines:
            machine.wait_ready()

        servers = Servers(store, server, lease)
        plan = plan_faults(random.Random(seed), faults, machines, sender, servers, lease)
        plan = [fault for fault in plan if fault[0] not in without]
        load = Load(site, random.Random(seed), lease, without)
        stack.callback(load.close)
        with contextlib.closing(_Round(site, machines, load, patience)) as round_:
            round_.drive(calls, plan, say)
            history = History(journal.read(journal.path()), lease)
            load.expect_again(lambda call: not history.may_be_wiped(call))
            round_.drain()
        _note_what_is_left(site, lease)
        load.collect()
        return check(
            journal.read(journal.path()),
            lease=lease,
            slots=len(pools) * POOL_SIZE,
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


class _Round:
    def __init__(self, site, machines, load, patience):
        self._site, self._machines, self._load, self._patience = site, machines, load, patience
        self._saboteur = Saboteur(load)

    def drive(self, calls, plan, say):
        """Send the calls, with the faults spread evenly among them."""
        load, spacing = self._load, calls / (len(plan) + 1)
        struck, moved_at = 0, time.monotonic()
        while load.sends < calls and time.monotonic() - moved_at < self._patience:
            is_due = struck < len(plan) and load.sends >= (struck + 1) * spacing
            if is_due and self._saboteur.can_strike(*plan[struck]):
                self._saboteur.strike(*plan[struck])
                struck += 1
            elif is_due or len(load.open_calls) >= BACKLOG:
                self._pause()
                if is_due or self._saboteur.is_at_work:
                    moved_at = time.monotonic()
            else:
                load.send()
                moved_at = time.monotonic()
                if say and load.sends % 1000 == 0:
                    say(f"{load.sends:,} sends, {struck} faults")

    def drain(self):
        left, moved_at = None, time.monotonic()
        while time.monotonic() - moved_at < self._patience:
            self._pause()
            now_left = len(self._load.open_calls) + self._load.open_runs()
            if now_left != left or self._saboteur.is_at_work:
                left, moved_at = now_left, time.monotonic()
            elif left == 0:
                return

    def close(self):
        self._saboteur.join()

    def _pause(self):
        time.sleep(0.2)
        self._load.collect()
        self._saboteur.revive(self._machines)
        _restore_unacked(self._site)


def _restore_unacked(site):
    """Workers look for a dead peer's messages on a Redis broker only every 100 seconds."""
    if not site.app.conf.broker_url.startswith("redis"):
        return
    with site.app.pool.acquire(block=True) as link, contextlib.suppress(*link.connection_errors):
        link.default_channel.qos.restore_visible(num=1000, interval=1)


def _note_what_is_left(site, lease):
    settings = Settings.from_app(site.app)
    # The last fault may have left a dead worker's lease for the living to reap.
    time.sleep(2 * lease)
    try:
        site.stop_workers()
    except subprocess.TimeoutExpired:
        journal.write("trouble", what="a worker would not shut down at the end")
    for key in leaked_keys(settings, leases_held=False):
        journal.write("left", key=key)
