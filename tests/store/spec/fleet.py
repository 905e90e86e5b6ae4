"""The rig's processes, which here tell the oracle all that they say and hear, and keep a trace."""

import itertools
import json

from celery_antflow.store import protocol
from celery_antflow.store.records import tag
from tests.store import rig as rigs
from tests.store.rig import BEAT, HOUR, LEASE, message_of
from tests.store.spec.oracle import Oracle, WorkerView, require

#: For how long the store must know a copy of a message, and keep a call that has failed.
MEMORY = 200 * HOUR


def _given(**fields):
    return {name: value for name, value in fields.items() if value}


def need_record(need, **more):
    family = need.member and need.family
    flags = {name: getattr(need, name) for name in ("burst", "key", "ordered", "place", "summed")}
    optional = _given(family=family, per=need.per and need.per / 1000, **flags)
    return {"id": need.id, "size": need.size, "cost": need.cost, **optional, **more}


def call_record(call):
    needs = [need_record(need) for need in call.needs if not need.per_worker]
    place = next((need.id for need in call.needs if need.place), None)
    if call.upstream:
        needs.insert(0, need_record(call.upstream, carry=True, until_held=place))
    stage = 2 if call.upstream else 1
    stamp = {"sent": f"{call.sent_at * 1000 + call.number % 1000:016}", "sender": "s"}
    return {
        "id": call.id,
        "task_id": call.task_id,
        "name": call.task,
        "route": call.queue,
        "tags": [tag("task", call.task_id)],
        "priority": call.priority,
        "needs": needs,
        **(stamp if call.conflict in ("latest", "replace") else {}),
        **_given(
            per_worker=[need_record(need) for need in call.needs if need.per_worker],
            delay=call.delay,
            timeout=call.timeout,
            timeout_fate=call.timeout_fate,
            acks_late=call.acks_late,
            conflict=call.conflict,
            retry=call.retry,
            fair=call.fair and {"key": call.fair[0], "weight": call.fair[1]},
            merge=call.merge and _merge_record(call, stamp),
            batch=call.batch and _batch_record(call),
            item=place and {"step": stage, "stage": stage, "place": place},
        ),
    }


def _batch_record(call):
    size, max_wait = call.batch
    return {"tag": tag("batch", *call.batch_key), "size": size, "max_wait": max_wait}


def _merge_record(call, stamp):
    return {
        "tag": tag("merge", call.needs[0].id),
        "rule": call.merge,
        **(stamp if call.merge == "debounce" else {}),
        **_given(retry=call.retry, awaited=call.awaited, parent=call.parent, period=call.period),
        **_given(wait=call.debounce, max_wait=call.max_wait),
    }


class Fleet:
    def __init__(self, rig):
        self.rig, self.oracle = rig, Oracle(lambda: rig.now)
        self.trace = []
        #: Told of each call that starts or is dropped, before the oracle is.
        self.observer = lambda call_id: None
        self._began, self._serial = rig.now, itertools.count()
        rig.observer = self._heard

    @property
    def workers(self):
        return [process for process in self.rig.processes if isinstance(process, Worker)]

    @property
    def holders(self):
        return [process for process in self.rig.processes if isinstance(process, Holder)]

    @property
    def has_seats(self):
        return any(worker.seats for worker in self.workers)

    def log(self, text):
        hours, rest = divmod(self.rig.now - self._began, HOUR)
        self.trace.append(f"{hours:4}h{rest / 1000:08.3f}  {text}")

    def add_worker(self, slots, queues):
        name = f"w{next(self._serial)}"
        self.log(f"{name} comes with {slots} slots for {' '.join(queues[:4])}")
        return Worker(self, name, slots, queues)

    def add_holder(self):
        return Holder(self, f"p{next(self._serial)}")

    def send(self, call, times=1):
        """Send a call straight to the store. With `times` above 1, replies are lost."""
        self.log(f"send {call}")
        self.oracle.sent(call)
        arguments = {"calls": [{**call_record(call), "copy_window": MEMORY}]}
        for _ in range(times):
            reply = self.rig.store.call("send", arguments, message_of(call.id))
        if reply:
            task_id = reply[call.id]["task_id"]
            self.log(f"  it joins {task_id}")
            self.oracle.joined(call, task_id)
        else:
            self.oracle.stood_alone(call, self.has_seats)
        self.read_inboxes()

    def operate(self, script, **arguments):
        self.log(f"{script} {arguments}")
        self.rig.store.call(script, arguments)
        self.read_inboxes()

    def end(self, process, *, is_closed):
        self.log(f"{process.name} {'closes its lease' if is_closed else 'dies'}")
        view = process.view() if isinstance(process, Worker) else None
        lapse = {}
        if not is_closed:
            lapse["lapses_at"] = process.next_beat - BEAT + LEASE
            # A hold of the dead process may yet be charged to a rate, which takes an hour to fade.
            lapse["reaped_by"] = self.rig.now + LEASE + BEAT + 2 * HOUR
        self.oracle.process_ended(process.name, process.waiting, view, **lapse)
        process.close() if is_closed else process.die()
        self.read_inboxes()

    def wipe(self):
        """The store loses its data. Each worker opens a lease again, and reclaims what it runs."""
        self.log("the store loses all its data")
        self.rig.store.client.delete(*self.stored_keys())
        self.oracle.wiped()
        for process in list(self.rig.processes):
            if isinstance(process, Worker):
                process.beat(open=process.lease)
                process.reclaim(process.grants_of_calls())
            else:
                process.die()
                self.add_holder()

    def stored_keys(self):
        return self.rig.store.client.keys(f"antflow:{{{self.rig.store.settings.namespace}}}:*")

    def read_inboxes(self):
        """A hold starts in the store, so the oracle must hear of it before the next step."""
        for holder in self.holders:
            if holder.waiting:
                holder.read_inbox()

    def complaints(self):
        return self.oracle.complaints([worker.view() for worker in self.workers])

    def _heard(self, process, grant):
        call_ids = [each["id"] for each in grant.get("members") or [grant]]
        for call_id in call_ids:
            self.observer(call_id)
        if "fate" in grant:
            self.log(f"  {process.name} reports {grant['id']} as {grant['fate']}")
            self.oracle.dropped(grant)
        else:
            self._log_start(process, "+".join(call_ids))
            self.oracle.started(process.name, grant, getattr(process, "view_before", None))

    def _log_start(self, process, call_id):
        self.log(f"  {process.name} starts {call_id}")
        if self.trace[-2].startswith(self.trace[-1].removesuffix(call_id)):
            self.trace[-2:] = [f"{self.trace[-2]} {call_id}"]


class Holder(rigs.Process):
    def __init__(self, fleet, name):
        self.fleet = fleet
        super().__init__(fleet.rig, name)

    def ask(self, call, *, once):
        self.fleet.log(f"{self.name} {'tries' if once else 'asks'} for {call}")
        self.fleet.oracle.sent(call)
        record = {"id": call.id, "hold": next(self._holds), **_given(urgent=call.urgent)}
        record["needs"] = [need_record(need) for need in call.needs]
        reply = self._call("hold", call=record, once=once)
        if "grant" in reply:
            self._take(reply["grant"])
        elif once:
            self.fleet.oracle.left(call.id)
        else:
            self.waiting.add(call.id)
        self.fleet.read_inboxes()

    def release(self, hold_id):
        self.fleet.log(f"{self.name} releases {hold_id}")
        self.fleet.oracle.left(hold_id)
        self.finish(hold_id)
        self.fleet.read_inboxes()


class Worker(rigs.Worker):
    def __init__(self, fleet, name, slots, queues):
        self.fleet = fleet
        #: The grants of the calls that it runs in batches, and the id of each one's batch.
        self._members, self._batch_of = {}, {}
        self._received = ()
        super().__init__(fleet.rig, name, slots, queues)

    def grants_of_calls(self):
        single = {key: grant for key, grant in self.running.items() if "members" not in grant}
        return single | self._members

    def view(self):
        idle = [other for other in self.fleet.workers if other is not self and other.free_slots]
        elsewhere = frozenset(queue for other in idle for queue in other.routes)
        queues = tuple(self.routes)
        return WorkerView(self.name, self.name, queues, self.free_slots, self.seats, elsewhere)

    def receive(self, *calls, sends=1):
        """Enter calls that have come through the broker."""
        more = f", and so on up to {calls[-1]}" if calls[1:] else ""
        self.fleet.log(f"{self.name} enters {calls[0]}{more}")
        for call in calls:
            self.fleet.oracle.sent(call)
        records = [{**call_record(call), "copy_window": MEMORY} for call in calls]
        self._received = calls
        reply = self.enter(*records, sends=sends)
        require(all(reply["entered"]), "call refused", f"{self.name} could not enter a new call")

    def receive_copy(self, call):
        self.fleet.log(f"{self.name} enters a copy of {call.id}")
        reply = self.enter({**call_record(call), "copy_window": MEMORY})
        require(reply["entered"] == [False], "runs twice", f"a copy of {call.id} was taken as new")

    def leave(self, *call_ids, how="done", has_failed=False, sends=1, **fields):
        outcome = "failed" if has_failed else how
        self.fleet.log(f"{self.name} leaves {' '.join(call_ids)}: {outcome} {fields or ''}")
        for call_id in call_ids:
            self.fleet.oracle.left(call_id, how, fields.get("delay"), has_failed)
        if has_failed:
            fields |= {"error": json.dumps({"type": "Error", "message": ""}), "keep_for": MEMORY}
        for call_id in call_ids:
            self._give_back(call_id, how=how, **fields)
        self.exchange(sends)

    def reclaim(self, grants):
        self.fleet.log(f"{self.name} reclaims {' '.join(grants) or 'nothing'}")
        calls = [self.fleet.oracle.open[call_id].call for call_id in grants]
        records = [{**call_record(call), "token": grants[call.id]["token"]} for call in calls]
        self.running, self._members, self._batch_of, self.seats = {}, {}, {}, 0
        for start in range(0, len(records), protocol.MOST_IN_A_BATCH):
            self.batch += 1
            part = records[start : start + protocol.MOST_IN_A_BATCH]
            batch, messages = {"reclaim": part, "slots": 0}, [message_of(it["id"]) for it in part]
            reply = protocol.exchange(self.rig.store.run, self.name, self.batch, batch, messages)
            tokens = self._note(reply).get("reclaimed") or {}
            for call_id in (record["id"] for record in part):
                self.fleet.oracle.reclaimed(self.view(), call_id, call_id in tokens)
            self.running |= {key: {"id": key, "token": token} for key, token in tokens.items()}
            self._note_stops(reply)
        self.exchange(routes=self.routes)

    def pass_on(self, call_id, successor):
        """End a pipeline's step, whose item goes on to the next stage."""
        report = {"call": call_record(successor)}
        arguments = {"id": call_id, "token": self.running[call_id]["token"], "report": report}
        self.rig.store.run("report_step", arguments, message_of(successor.id), b"")
        self.fleet.log(f"{self.name} leaves {call_id}: done, and followed by {successor}")
        self.fleet.oracle.left(call_id)
        self.fleet.oracle.sent(successor)
        self.finish(call_id)

    def exchange(self, sends=1, routes=None, **fields):
        self.routes = self.routes if routes is None else routes
        self.fleet.oracle.subscribed(routes or ())
        self.view_before, self._claims = self.view(), []
        reply = super().exchange(sends, routes, **fields)
        duplicates = [grant["id"] for grant in self._claims if grant.get("fate") == "duplicate"]
        for call in self._received:
            if call.id not in duplicates:
                self.fleet.oracle.stood_alone(call, self.fleet.has_seats or self.view_before.seats)
        self._received = ()
        # A duplicate may be why the call that it has joined starts in the same reply.
        for grant in sorted(self._claims, key=lambda grant: grant["id"] not in duplicates):
            for member in grant.get("members", ()):
                self._members[member["id"]], self._batch_of[member["id"]] = member, grant["id"]
            super()._take(grant)
        if self.seats != self.view_before.seats:
            self.fleet.log(f"  {self.name} keeps {self.seats} seats")
        self._note_stops(reply)
        self.fleet.read_inboxes()
        return reply

    def _note_stops(self, reply):
        for call_id in reply.get("stop") or ():
            self.fleet.log(f"  {self.name} is told to stop {call_id}")
            self.fleet.oracle.told_to_stop(call_id)

    def _take(self, grant):
        self._claims.append(grant)

    def _give_back(self, call_id, **leave):
        """The last call to leave a batch gives back its permits."""
        grant = self._members.pop(call_id, None) or self.running.pop(call_id)
        self._leaves.append({"id": call_id, "token": grant["token"], **leave})
        batch_id = self._batch_of.pop(call_id, None)
        if batch_id and batch_id not in self._batch_of.values():
            self.fleet.oracle.left(batch_id)
            self._give_back(batch_id, how="done")
