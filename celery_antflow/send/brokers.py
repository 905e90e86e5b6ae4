"""Tells apart deployments that share a store, so that a call runs only on its own broker."""

from __future__ import annotations

import weakref
from typing import Any
from urllib.parse import parse_qsl

from celery_antflow.store.records import tag

_marks: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def broker_mark(app: Any) -> str:
    """Return a short label for the app's broker: its kind, database or virtual host, and prefix.

    The host is no part of it, since one server can go by several names.
    """
    if app not in _marks:
        # Workers consume from this connection. It is never opened here.
        _marks[app] = _mark(app.connection_for_read())
    return _marks[app]


def is_own_broker(app: Any, connection: Any) -> bool:
    """Tell whether a connection that a caller has passed leads to the app's own broker."""
    own = app.producer_pool.connections.connection
    # A connection with alternatives may have failed over to another host.
    is_same_server = own.alt or (connection.hostname, connection.port) == (own.hostname, own.port)
    return bool(is_same_server) and _mark(connection) == _mark(own)


def _mark(connection: Any) -> str:
    kind, options = connection.get_transport_cls().driver_type, connection.transport_options
    place = str(connection.virtual_host or "/")
    if kind == "redis":
        # A Unix socket's URL has its database in the query.
        query = dict(parse_qsl(str(connection.hostname).partition("?")[2]))
        place = query.get("virtual_host", place).strip("/").lstrip("0")
    prefix = options.get("global_keyprefix") or options.get("queue_name_prefix") or ""
    return tag(kind, place, prefix)[:8]
