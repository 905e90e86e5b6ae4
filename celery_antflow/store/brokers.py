"""The addresses of the brokers that use a namespace, each with its mark. See `send/brokers.py`."""

from __future__ import annotations

from collections.abc import Mapping

from celery_antflow.errors import StoreUnavailable
from celery_antflow.store.store import Connection, Store

# Entries are only ever added, so the list's length shows whether it has changed since it was read.
# It is a script because the documented ACL rule has no transactions.
_ADD = """
local address, mark, length = unpack(ARGV)
if redis.call('HLEN', KEYS[1]) ~= tonumber(length) then return 0 end
return redis.call('HSET', KEYS[1], address, mark)
"""


class Addresses:
    def __init__(self, store: Store, connection: Connection) -> None:
        self._key, self._connection = store.key("brokers"), connection

    def read(self) -> dict[str, str]:
        words = [word.decode() for word in self._connection.execute("HGETALL", self._key)]
        return dict(zip(words[::2], words[1::2], strict=True))

    def add(self, address: str, mark: str, listed: Mapping[str, str]) -> bool:
        """Return False if `listed` is out of date. Of two newcomers, one must see the other."""
        try:
            entry = address, mark, len(listed)
            return bool(self._connection.execute("EVAL", _ADD, 1, self._key, *entry))
        except StoreUnavailable:
            # A store that is full must still be drained. The next process adds the address.
            return True
