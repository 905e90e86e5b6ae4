"""How a run keeps its items, values and errors: with the app's own serializers."""

from __future__ import annotations

import base64
import builtins
from collections.abc import Mapping
from typing import Any

from celery import exceptions
from celery.utils.serialization import create_exception_cls
from kombu import serialization
from kombu.utils.encoding import safe_str

from celery_antflow import errors
from celery_antflow.pipeline.definition.unpacking import value_in
from celery_antflow.send import envelope
from celery_antflow.worker.execution import endings

_LONGEST_MESSAGE = 1000
_FAILED_PART = "celery_antflow.failed_part"


def encode(value: Any, serializer: str) -> bytes:
    content_type, encoding, data = serialization.dumps(value, serializer)
    return envelope.pack(data, content_type, encoding, None, None, None)


def decode(app: Any, packed: bytes) -> Any:
    return _open(app, packed).decode() if packed else None


def stage_input(app: Any, first_message: bytes) -> Any:
    """Return the value that a stage was given, from the message that began it."""
    message = _open(app, first_message)
    args, kwargs, _ = message.decode()
    return value_in(args, kwargs, message.headers)


def _open(app: Any, packed: bytes) -> Any:
    names = [*app.conf.accept_content, *(app.conf.result_accept_content or ())]
    return envelope.unpack(packed, serialization.prepare_accept_content(names))


def encode_value(app: Any, value: Any) -> bytes:
    return encode(value, app.conf.result_serializer)


def encode_error(app: Any, error: BaseException) -> tuple[dict[str, str], bytes]:
    """Return a summary of the error that any script can read, and the error itself."""
    text = safe_str(error)[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
    summary = {"type": type(error).__name__, "message": text}
    try:
        return summary, encode_value(app, app.backend.prepare_exception(error))
    except Exception:
        return summary, b""


def error_of(app: Any, outcome: Mapping[str, Any], payload: bytes) -> BaseException:
    """Return why an item did not succeed."""
    if outcome["state"] == "cancelled" and "fate" not in outcome:
        return _named("TaskRevokedError", "The run was cancelled.")
    if payload:
        error: BaseException = app.backend.exception_to_python(decode(app, payload))
        return error
    if summary := outcome.get("error"):
        return _named(summary["type"], summary["message"])
    if "fate" in outcome:
        return endings.error_for(outcome["name"], outcome)
    return _named("Ignore", f"{outcome['name']} ended without a result.")


def failed_part(outcome: Mapping[str, Any], payload: bytes) -> dict[str, Any]:
    """Return what stands for a part's exception in a join's message, where JSON cannot hold one."""
    return {_FAILED_PART: [outcome, base64.b64encode(payload).decode()]}


def with_errors(app: Any, values: list[Any]) -> list[Any]:
    """Return the values, with its exception in place of each `failed_part`."""

    def restored(value: Any) -> Any:
        if not (isinstance(value, dict) and _FAILED_PART in value):
            return value
        outcome, payload = value[_FAILED_PART]
        return error_of(app, outcome, base64.b64decode(payload))

    return list(map(restored, values))


def _named(name: str, message: str) -> BaseException:
    """Rebuild an error that the gate saw, of which only the name and the text are known."""
    for module in (errors, exceptions, builtins):
        kind = getattr(module, name, None)
        if isinstance(kind, type) and issubclass(kind, Exception):
            return kind(message)
    unknown: BaseException = create_exception_cls(name, __name__)(message)
    return unknown
