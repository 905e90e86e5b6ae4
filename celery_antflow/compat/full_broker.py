"""Mend for kombu, whose consumer crashes on a Redis that has reached its `maxmemory`.

kombu pops a message and then notes it as unacked, in a transaction. A full Redis refuses every
transaction, even one that acks, so the worker ends, the message is lost, and nothing drains the
queue. These transactions only move or delete what is already there, so they may safely go on.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

# Redis checks its memory only at a script's first write, and never refuses a deletion.
_REPLAY = """
redis.call('HDEL', ARGV[1], '')
for _, command in ipairs(cjson.decode(ARGV[2])) do redis.call(unpack(command)) end
"""


def go_on_when_full(channel: Any) -> None:
    make_client, restore_visible = channel.Client, channel.qos.restore_visible
    unacked_key = channel.global_keyprefix + channel.qos.unacked_key

    def unless_full(attempt: Callable[[], Any], instead: Callable[[], Any]) -> Any:
        try:
            return attempt()
        except channel.ResponseError as error:
            if "'maxmemory'" not in str(error):
                raise
        return instead()

    def client(**options: Any) -> Any:
        made = make_client(**options)
        make_pipeline = made.pipeline

        def pipeline(*args: Any, **kwargs: Any) -> Any:
            pipe = make_pipeline(*args, **kwargs)
            execute = pipe.execute

            def execute_or_replay() -> Any:
                commands = [command for command, _options in pipe.command_stack]
                return unless_full(execute, lambda: replay(made, commands))

            pipe.execute = execute_or_replay
            return pipe

        made.pipeline = pipeline
        return made

    def replay(client: Any, commands: list[tuple[Any, ...]]) -> None:
        words = [[w.decode() if isinstance(w, bytes) else str(w) for w in it] for it in commands]
        client.eval(_REPLAY, 0, unacked_key, json.dumps(words))

    channel.Client = client
    # It takes a lock. Messages past their visibility time-out can wait until there is room.
    channel.qos.restore_visible = lambda **options: unless_full(
        lambda: restore_visible(**options), lambda: None
    )
