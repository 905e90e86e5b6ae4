"""Names that a process leaves on its broker, for other processes to find there.

On Redis they are the members of one set. On RabbitMQ each is an exchange with no bindings.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import amqp
from kombu.exceptions import OperationalError

_NAME = "antflow.broker"


class BrokerAway(Exception):
    """The broker cannot be reached."""


class SignsRefused(Exception):
    """The broker is there, but it is full or denies this user the right."""


@contextlib.contextmanager
def signs_on(connection: Any) -> Iterator[_RedisSigns | _AmqpSigns]:
    kind = _AmqpSigns if connection.transport.driver_type == "amqp" else _RedisSigns
    try:
        yield kind(connection.ensure_connection(max_retries=0))
    except (OperationalError, *connection.connection_errors) as error:
        raise BrokerAway(error) from error
    except connection.channel_errors as error:
        raise SignsRefused(error) from error


class _RedisSigns:
    def __init__(self, connection: Any) -> None:
        self._client = connection.default_channel.client

    def has(self, sign: str) -> bool:
        # kombu adds the key prefix to SMEMBERS, and not to SISMEMBER.
        return sign.encode() in self._client.smembers(_NAME)

    def leave(self, sign: str) -> None:
        if not self.has(sign):
            self._client.sadd(_NAME, sign)


class _AmqpSigns:
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def has(self, sign: str) -> bool:
        try:
            self._declare(sign, passive=True)
        except amqp.NotFound:
            return False
        return True

    def leave(self, sign: str) -> None:
        self._declare(sign, passive=False)

    def _declare(self, sign: str, *, passive: bool) -> None:
        # An error closes the channel that it came on.
        with self._connection.channel() as channel:
            channel.exchange_declare(
                f"{_NAME}.{sign}", "direct", passive=passive, durable=True, auto_delete=False
            )
