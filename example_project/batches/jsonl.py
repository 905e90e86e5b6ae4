"""Checks a user's file before it is uploaded, so that a mistake shows now and not in an hour."""

import json
from dataclasses import dataclass
from typing import Any, NoReturn

# The Batch API's bounds for one file.
MAX_REQUESTS = 50_000
MAX_BYTES = 200_000_000


class BadFileError(ValueError):
    """Names the file, the line and the fix."""


@dataclass(frozen=True)
class RequestFile:
    name: str
    endpoint: str
    #: The user's own lines, less any byte order mark, blank lines and carriage returns.
    content: bytes


def read_requests(name: str, data: bytes) -> RequestFile:
    if len(data) > MAX_BYTES:
        raise BadFileError(f"{name} is over 200 MB, the most that a batch takes; split it.")
    lines: list[str] = []
    line_of_id: dict[str, int] = {}
    endpoint = ""
    # As bytes, since str.splitlines would also split at characters that JSON allows in a string.
    for number, raw in enumerate(data.splitlines(), 1):
        try:
            if not (line := _decode(raw)):
                continue
            request = _parse(line)
            endpoint = endpoint or request["url"]
            if request["url"] != endpoint:
                raise BadFileError(
                    f"its url is {request['url']!r}, but a batch has one endpoint and this "
                    f"file's is {endpoint!r}; move it to another file."
                )
            if (first := line_of_id.setdefault(request["custom_id"], number)) != number:
                raise BadFileError(
                    f"custom_id {request['custom_id']!r} is on line {first} too; make it unique."
                )
        except BadFileError as error:
            raise BadFileError(f"{name}, line {number}: {error}") from None
        lines.append(line)
    if not 0 < len(lines) <= MAX_REQUESTS:
        raise BadFileError(
            f"{name} has {len(lines):,} requests, and a batch takes 1 to {MAX_REQUESTS:,}."
        )
    return RequestFile(name, endpoint, "".join(f"{line}\n" for line in lines).encode())


def _decode(raw: bytes) -> str:
    try:
        return raw.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise BadFileError("it is not UTF-8; save the file as UTF-8.") from None


def _parse(line: str) -> dict[str, Any]:
    if line.startswith("["):
        raise BadFileError("it starts a JSON array; put one request on each line, with no [ ].")
    try:
        request = json.loads(line, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        raise BadFileError(
            f"it is not JSON ({error.msg}, column {error.colno}); "
            "put one whole request on each line, with no comma after it."
        ) from None
    if not isinstance(request, dict):
        raise BadFileError("it is not a JSON object; put one request on each line.")
    for field, kind, example in (
        ("custom_id", str, '"review-1"'),
        ("url", str, '"/v1/chat/completions"'),
        ("body", dict, '{"model": ...}'),
    ):
        if not isinstance(request.get(field), kind) or not request[field]:
            raise BadFileError(f'it needs a "{field}", such as {example}.')
    if request.get("method") != "POST":
        raise BadFileError(f'it needs "method": "POST", not {request.get("method")!r}.')
    return request


def _refuse_constant(name: str) -> NoReturn:
    raise BadFileError(f"JSON has no {name}; use null or a number.")
