"""Draws a world from a seed: its features, its tasks and queues, and the steps of its history."""

import random
from dataclasses import dataclass, field, replace

from tests.store.rig import HOUR
from tests.store.spec.terms import Need

#: In the order in which a call takes them.
LIMITS = {
    "place": Need("stage:first", 2, place=True),
    "mutex": Need("mutex:m"),
    "keyed": Need("semaphore:tenant", 2),
    "bucket": Need("rate:bucket", 6, per=HOUR, burst=3),
    "strict": Need("rate:strict", 5, per=HOUR),
    "semaphore": Need("semaphore:db", 3),
    "per_worker": Need("semaphore:gpu", 2, per_worker=True),
}
SECOND_STAGE = Need("stage:second", 1, place=True)
AT_A_MUTEX = ("skip", "latest", "replace", "ordered")
MERGES = ("unique", "period", "debounce")
#: Each of these has a task of its own.
POLICIES = (*AT_A_MUTEX, *MERGES, "batch")
OPTIONS = ("fair", "cost", "priority", "countdown", "timeout", "queues", "unstaffed")
#: Step -> how often it is taken, where the world has the feature of that name.
EVENTS = {
    "snooze": 5,
    "retry": 4,
    "block": 4,
    "resize": 1.5,
    "pause": 1.5,
    "revoke": 1.5,
    "purge": 0.6,
    "cut_short": 2,
    "crash": 1.2,
    "copy": 2,
    "evict": 0.8,
    "reclaim": 0.7,
}
FEATURES = (*LIMITS, *POLICIES, *OPTIONS, *EVENTS)

STEPS = 110
#: Every seed that this divides has hundreds of keys, queues or running calls.
CROWDED = 8
CROWDS = ("keys", "queues", "slots")


@dataclass
class Task:
    name: str
    #: Its limits, policies and options, out of `FEATURES`.
    features: set
    queues: list
    acks_late: bool
    #: For a unique task.
    until: str = "finished"

    def needs(self, draw, keys):
        """Return the needs of one call, whose arguments choose among `keys`."""
        has, needs = self.features.__contains__, []
        if self.features & set(MERGES):
            key = Need(f"semaphore:{self.name}/key", member=draw.choice(keys))
            needs.append(replace(key, key=True, ordered=True))
        for name, need in LIMITS.items():
            if not has(name):
                continue
            changes = {}
            if name in ("mutex", "keyed"):
                changes["member"] = draw.choice(keys)
            if name == "mutex":
                changes["ordered"] = has("ordered")
                changes["key"] = has("ordered") or has("latest") or has("replace")
            elif name != "place" and has("cost"):
                changes |= {"cost": draw.choice([1, 1, 2]), "summed": has("batch")}
            needs.append(replace(need, **changes))
        return tuple(needs)


@dataclass
class World:
    seed: int
    features: set
    tasks: list
    #: (slots, queues) for each worker.
    workers: list
    queues: list
    keys: list
    crowd: str | None = None
    #: (name, seed). Each step draws from its own seed, so a history can be shortened.
    steps: list = field(default_factory=list)


def draw_world(seed, without=()):
    draw = random.Random(seed)
    # Worlds with few features put more calls in each line, and so judge order more sharply.
    share = draw.choice([0.25, 0.5, 0.7, 0.85])
    features = {name for name in FEATURES if draw.random() < share} - set(without)
    queues = ["a", "b"] if "queues" in features else ["a"]
    workers = [(draw.randint(1, 2), queues), (draw.randint(1, 4), queues[-1:])]
    if "unstaffed" in features:
        queues = [*queues, "z"]
    tasks = _draw_tasks(draw, features, queues)
    world = World(seed, features, tasks, workers, queues, draw.choice([["x"], ["x", "x", "y"]]))
    world.steps = _draw_steps(draw, features)
    if seed % CROWDED == 0:
        _crowd(world, draw, CROWDS[seed // CROWDED % len(CROWDS)])
    return world


def _draw_tasks(draw, features, queues):
    def some(names, chance):
        return {name for name in names if name in features and draw.random() < chance}

    policies = [name for name in POLICIES if name in features]
    tasks = []
    for number, policy in enumerate([*policies, None, None]):
        own = some(LIMITS, draw.choice([0.2, 0.5])) | some(OPTIONS, 0.6) | {policy} - {None}
        if policy in MERGES:
            own |= some([draw.choice(["skip", "latest", "replace"])], 0.3)
        if policy in (*MERGES, "ordered", "batch"):
            own.discard("place")
        if own & set(AT_A_MUTEX):
            own.add("mutex")
        own_queues = [draw.choice(queues[:2])]
        if "queues" in own:
            own_queues = queues[:2] * 2
        if "unstaffed" in own:
            own_queues = [*own_queues * 3, "z"]
        until = draw.choice(["finished", "started"]) if policy == "unique" else "finished"
        tasks.append(Task(f"t{number}", own, own_queues, draw.random() < 0.7, until))
    return tasks


def _draw_steps(draw, features):
    weights = {"send": 9, "finish": 9, "wait": 3, "rest": 7}
    weights |= {name: weight for name, weight in EVENTS.items() if name in features}
    weights |= {"release": 4} if "block" in features else {}
    weights |= {"reroute": 0.7} if "unstaffed" in features else {}
    steps = []
    for name in draw.choices(list(weights), weights.values(), k=STEPS):
        # The sends of a burst are of one task, which the seed's first digits choose.
        burst = draw.choice([1, 1, 1, 2, 3, 8]) if name == "send" else 1
        first = draw.randrange(1000) * 1000
        steps += [(name, first + draw.randrange(1000)) for _ in range(burst)]
    return steps


def _crowd(world, draw, crowd):
    world.crowd = crowd
    if crowd == "keys":
        world.workers = [(500, world.workers[0][1])]
    elif crowd == "queues":
        many = [f"q{n}" for n in range(200)]
        world.queues = [*world.queues, *many]
        world.workers.append((8, many))
    else:
        world.workers.append((150, ["wide"]))
        world.queues = [*world.queues, "wide"]
    world.steps = world.steps[: STEPS // 2]
    world.steps.insert(draw.randrange(STEPS // 4), (f"crowd_of_{crowd}", draw.randrange(10**6)))
