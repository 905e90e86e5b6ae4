"""Lets a rig run the Lua of format 1, taken from git history."""

import json
import subprocess
import sys

from tests.harness.release import install_release

COMMIT = "21fe3cd"
OLD_NAMES = {
    "acks_late": "late",
    "timeout": "patience",
    "timeout_fate": "impatient",
    "copy_window": "unacked",
}


def script_sources(folder):
    install_release(folder, COMMIT)
    program = (
        "import json; from celery_antflow.store.redis.lua import script, script_names; "
        "print(json.dumps({name: script(name).source.decode() for name in script_names()}))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=folder))


def store_methods(rig, sources):
    """Return the methods to replace on the rig's store, by name."""
    root = f"antflow:{{{rig.store.settings.namespace}}}:"
    scripts = {name: rig.store.client.register_script(text) for name, text in sources.items()}

    def evaluate(script, arguments, *payloads):
        values = [rig.now, json.dumps(_translated(arguments)), *payloads]
        return scripts[script](keys=[f"{root}meta"], args=values)

    def run(script, arguments, *payloads):
        if script == "fill_run":  # there, the first payload is the message of the run's callback
            payloads = (b"", *payloads)
        if script == "send":  # there, it takes one call and answers for that alone
            (call,) = arguments["calls"]
            joined = json.loads(evaluate(script, {"call": call}, *payloads))
            return json.dumps(joined and {call["id"]: joined})
        return evaluate(script, arguments, *payloads)

    return {"run": run, "try_quickly": run, "key": lambda name: f"{root}1:{name}"}


def _translated(value):
    if isinstance(value, list | tuple):
        return [_translated(each) for each in value]
    if not isinstance(value, dict):
        return value
    record = {OLD_NAMES.get(name, name): _translated(each) for name, each in value.items()}
    if record.get("place") is True:
        record["keep"] = record.pop("place")
    if record.get("key") is True:
        del record["key"]
        record.update({"merge_key": True} if record.pop("ordered", False) else {})
    return record
