"""The addresses of the brokers that use a namespace, each with its mark. See `send/brokers.py`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

from celery_antflow.errors import StoreUnavailable
from celery_antflow.store.store import Connection, Store

# For how long the list is kept. Each process that starts renews it.
_SECONDS = 365 * 24 * 3600
# Entries are only ever added, so the list's length shows whether it has changed since it was read.
# It is a script because the documented ACL rule has no transactions.
_ADD = """
local seconds, address, mark, length = unpack(ARGV)
if address then
  if redis.call('HLEN', KEYS[1]) ~= tonumber(length) then return 0 end
  redis.call('HSET', KEYS[1], address, mark)
end
redis.call('EXPIRE', KEYS[1], seconds)
return 1
"""


class Addresses:
    def __init__(self, store: Store, connection: Connection) -> None:
        self._key, self._connection = store.key("brokers"), connection

    def read(self) -> dict[str, str]:
        words = [word.decode() for word in self._connection.execute("HGETALL", self._key)]
        return dict(zip(words[::2], words[1::2], strict=True))

    def mark_of(
        self,
        address: str,
        choose: Callable[[Mapping[str, str]], tuple[str, bool]],
        *,
        always_choose: bool,
    ) -> str:
        """Return the address's mark. `choose` gives a new one its mark, and says if it is to last.

        Of two newcomers, the second is asked again, and then sees the first.
        """
        while True:
            listed = self.read()
            is_new = address not in listed
            mark, is_to_last = (
                choose(listed) if is_new or always_choose else (listed[address], True)
            )
            entry = (address, mark, len(listed)) if is_new and is_to_last else ()
            # A store that is full must still be drained, so it is no reason to give up.
            with contextlib.suppress(StoreUnavailable):
                if not self._connection.execute("EVAL", _ADD, 1, self._key, _SECONDS, *entry):
                    continue
            return mark
