"""A Celery message as the store keeps it: one line of JSON, then the body as it was sent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kombu.message import Message
from kombu.utils import json
from kombu.utils.encoding import str_to_bytes

_VERSION = 1
# kombu has undone the compression, and the others repeat a field or belong to one delivery.
_SPENT = {"compression", "application_headers", "delivery_info", "delivery_tag", "body_encoding"}
# Fields of a request that Celery fills in from the message's body and properties.
_SET_BY_CELERY = {
    *("args", "kwargs", "callbacks", "errbacks", "chain", "chord"),
    *("properties", "reply_to", "correlation_id", "hostname", "delivery_info"),
}


def pack(
    body: bytes | str,
    content_type: str | None,
    content_encoding: str | None,
    headers: Mapping[str, Any] | None,
    properties: Mapping[str, Any] | None,
    delivery_info: Mapping[str, Any] | None,
) -> bytes:
    delivery_info = delivery_info or {}
    envelope = [
        _VERSION,
        content_type,
        content_encoding,
        {name: value for name, value in (headers or {}).items() if name != "compression"},
        {name: value for name, value in (properties or {}).items() if name not in _SPENT},
        {name: delivery_info.get(name) for name in ("exchange", "routing_key", "redelivered")},
    ]
    head: str = json.dumps(envelope, separators=(",", ":"))
    return b"\n".join((head.encode(), str_to_bytes(body)))


def pack_message(message: Any) -> bytes:
    return pack(
        message.body,
        message.content_type,
        message.content_encoding,
        message.headers,
        message.properties,
        message.delivery_info,
    )


def pack_request(request: Any) -> bytes:
    """Pack a worker's request, with what `task_received` handlers added to its `request_dict`.

    The call may start from a request that is built anew, and Celery sends that signal only once.
    """
    message = request.message
    headers = message.headers
    # A message of task protocol 1 has no headers from which a request is built.
    if "task" in headers:
        marks = {
            name: value
            for name, value in request.request_dict.items()
            if name not in _SET_BY_CELERY and headers.get(name) is not value and _is_json(value)
        }
        headers = {**headers, **marks}
    return pack(
        message.body,
        message.content_type,
        message.content_encoding,
        headers,
        message.properties,
        message.delivery_info,
    )


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def unpack(packed: bytes, accept: set[str] | None = None) -> Any:
    """Return a kombu message, whose body is decoded only if `accept` has its content type."""
    head, _, body = packed.partition(b"\n")
    _, content_type, content_encoding, headers, properties, delivery_info = json.loads(head)
    delivery_info["redelivered"] = bool(delivery_info["redelivered"])
    return Message(
        body,
        content_type=content_type,
        content_encoding=content_encoding,
        headers=headers,
        properties=properties,
        delivery_info=delivery_info,
        accept=accept,
    )
