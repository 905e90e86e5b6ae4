"""Tells apart deployments that share a store, so that a call runs only on its own broker.

Each call's route has its broker's *mark*. A mark starts from the broker's kind, database or virtual
host, and prefix. The host cannot be part of it, since one server goes by several names.

So the store lists every *address* that it has met, with its mark, and a process leaves a *sign* of
its address on its own broker. At a new address, a process looks for the signs of the listed ones.
If it finds one, that is the same broker under another name. If not, it takes a mark of its own.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

from kombu.utils.url import url_to_parts

from celery_antflow import apps
from celery_antflow.compat.signs import BrokerAway, SignsRefused, signs_on
from celery_antflow.errors import StoreUnavailable
from celery_antflow.store.brokers import Addresses
from celery_antflow.store.records import tag

logger = logging.getLogger("celery_antflow")

_TIMEOUT = 5.0

_marks: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_kinds: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def broker_mark(app: Any, timeout: float | None = None) -> str:
    """Return the mark of the app's broker.

    The first call asks the store, for `timeout` seconds at most, and can raise `StoreUnavailable`.
    """
    if app not in _marks:
        _marks[app] = _find_mark(app, timeout, is_worker=False)
    return _marks[app]


def marks_to_serve(app: Any) -> list[str]:
    """Return a worker's own mark, and then that of `antflow_old_broker_url`.

    It asks afresh and leaves the signs again, since either server may have lost its data.
    """
    marks = [_find_mark(app, None, is_worker=True)]
    _marks[app], store = marks[0], apps.store_for(app)
    if url := store.settings.old_broker_url:
        old = app.connection_for_read(url)
        with store.connection(_TIMEOUT) as connection:
            marks.append(Addresses(store, connection).read().get(_address(old), plain_mark(old)))
    return list(dict.fromkeys(marks))


def likely_mark(app: Any) -> str:
    """Return the mark as far as it is known without asking anyone."""
    return _marks.get(app) or plain_mark(app.connection_for_read())


def kind_of(app: Any) -> str:
    """Return kombu's name for the kind of the app's broker, such as "amqp" or "redis"."""
    if app not in _kinds:
        _kinds[app] = _kind(app.connection_for_read())
    return _kinds[app]


def is_own_broker(app: Any, connection: Any) -> bool:
    """Tell whether a connection that a caller has passed leads to the app's own broker."""
    own = app.producer_pool.connections.connection
    # A connection with alternatives may have failed over to another host.
    is_same_server = own.alt or (connection.hostname, connection.port) == (own.hostname, own.port)
    return bool(is_same_server) and plain_mark(connection) == plain_mark(own)


def plain_mark(connection: Any) -> str:
    """Return the mark that this broker has if it is the first of its kind in a namespace."""
    kind, options = _kind(connection), connection.transport_options
    place = str(connection.virtual_host or "/")
    if kind == "redis":
        # A Unix socket's URL has its database in the query.
        query = dict(parse_qsl(str(connection.hostname).partition("?")[2]))
        place = query.get("virtual_host", place).strip("/").lstrip("0")
    prefix = options.get("global_keyprefix") or options.get("queue_name_prefix") or ""
    return tag(kind, place, prefix)[:8]


def _kind(connection: Any) -> str:
    return str(connection.get_transport_cls().driver_type)


def _address(connection: Any) -> str:
    """Return a label for the servers that the URL names. It starts with their plain mark."""
    servers = {(part.hostname, part.port) for part in map(url_to_parts, connection.alt)}
    servers = servers or {(connection.hostname, connection.port)}
    master = connection.transport_options.get("master_name") or ""
    return f"{plain_mark(connection)}-{tag(master, *sorted(map(str, servers)))[:12]}"


def _find_mark(app: Any, timeout: float | None, *, is_worker: bool) -> str:
    # Workers consume from this connection.
    with app.connection_for_read() as broker:
        has_url = app.conf.broker_url or app.conf.broker_read_url
        if not has_url or _kind(broker) not in ("amqp", "redis"):
            return plain_mark(broker)
        store = apps.store_for(app)
        if store.is_in_memory:
            return plain_mark(broker)
        with store.connection(timeout or _TIMEOUT, is_timeout_fixed=bool(timeout)) as connection:
            return _look_up(broker, Addresses(store, connection), is_worker=is_worker)


def _look_up(broker: Any, addresses: Addresses, *, is_worker: bool) -> str:
    address, plain = _address(broker), plain_mark(broker)
    while True:
        listed = addresses.read()
        if address in listed and not is_worker:
            return listed[address]
        alike = {it: mark for it, mark in listed.items() if it.startswith(plain)}
        try:
            mark = _choose_and_sign(broker, address, alike)
        except (BrokerAway, SignsRefused) as error:
            if alike and address not in alike:
                _cannot_tell(broker, error)
            return alike.get(address, plain)
        if address in listed or addresses.add(address, mark, listed):
            return mark


def _choose_and_sign(broker: Any, address: str, alike: Mapping[str, str]) -> str:
    """`alike` has the mark of each listed address whose plain mark is the same as ours."""
    plain, own = plain_mark(broker), tag(address)[:8]
    with signs_on(broker) as signs:
        mark = alike.get(address) or next((alike[it] for it in alike if signs.has(it)), None)
        # The sign of its own mark keeps a broker apart even if the store loses the list.
        mark = mark or (own if plain in alike.values() or signs.has(own) else plain)
        signs.leave(address)
        if mark == own:
            signs.leave(own)
    if alike and mark not in alike.values():
        logger.warning(
            "Another broker than %s has used this namespace of the store. Each runs only its own "
            "calls, and they share every limit; to share nothing, give each its own "
            "antflow_namespace. If this broker replaces the other, set antflow_old_broker_url on "
            "the workers, or the calls that wait in the store will not run.",
            broker.as_uri(),
        )
    return mark


def _cannot_tell(broker: Any, error: Exception) -> None:
    question = f"Cannot tell whether {broker.as_uri()} is the broker of this namespace's calls"
    if isinstance(error, BrokerAway):
        raise StoreUnavailable(f"{question}, since it cannot be reached ({error}).") from error
    logger.warning("%s, and will take it to be. It refused a sign (%s).", question, error)
