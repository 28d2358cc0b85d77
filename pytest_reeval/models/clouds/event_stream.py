"""Turn Bedrock's binary event stream into the server-sent events of Anthropic's API.

botocore can decode it too, but a user with an API key need not have botocore.
"""

from __future__ import annotations

import base64
import json
import re
import struct
import zlib
from collections.abc import AsyncIterator

from pytest_reeval.models.loose_json import Json, dig, load
from pytest_reeval.network.peers import Failed

MAX_MESSAGE_BYTES = 32 * 2**20

_PRELUDE = struct.Struct(">III")
"""The length of a message, the length of its headers, and the checksum of those two."""

_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
"""The size of each type of header value. Bytes and strings start with their own size."""

_ERROR_TYPES = {
    "throttling": "rate_limit_error",
    "serviceunavailable": "overloaded_error",
    "validation": "invalid_request_error",
    "accessdenied": "permission_error",
    "resourcenotfound": "not_found_error",
}

_DAMAGED = "the event stream is damaged"


async def as_server_sent_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    held = bytearray()
    async for chunk in chunks:
        held += chunk
        while len(held) >= _PRELUDE.size:
            size, headers_size, checksum = _PRELUDE.unpack_from(held)
            start = _PRELUDE.size + headers_size
            if zlib.crc32(held[:8]) != checksum or not start + 4 <= size <= MAX_MESSAGE_BYTES:
                raise Failed(_DAMAGED)
            if len(held) < size:
                break
            message = bytes(held[:size])
            del held[:size]
            if zlib.crc32(message[:-4]) != int.from_bytes(message[-4:]):
                raise Failed(_DAMAGED)
            try:
                event = _event(_headers(message[_PRELUDE.size : start]), message[start:-4])
            except (ValueError, IndexError, TypeError):
                raise Failed(_DAMAGED) from None
            if re.fullmatch(r"\w+", name := str(dig(event, "type") or "")):
                yield f"event: {name}\ndata: {json.dumps(event)}\n\n".encode()
    if held:
        raise Failed("the event stream is cut short")


def anthropic_error(name: str, message: str) -> Json:
    """Return one of Bedrock's exceptions, such as `ThrottlingException`, as Anthropic words it."""
    kind = _ERROR_TYPES.get(name.lower().removesuffix("exception"), "api_error")
    return {"type": "error", "error": {"type": kind, "message": message or name}}


def _event(headers: dict[str, str], payload: bytes) -> object:
    data = load(payload)
    if headers.get(":message-type") != "event":
        name = headers.get(":exception-type") or headers.get(":error-code", "")
        said = dig(data, "message") or dig(data, "Message") or headers.get(":error-message", "")
        return anthropic_error(name, str(said))
    if headers.get(":event-type") != "chunk":
        return None
    return json.loads(base64.b64decode(dig(data, "bytes")))


def _headers(data: bytes) -> dict[str, str]:
    headers, at = {}, 0
    while at < len(data):
        name_end = at + 1 + data[at]
        name, start = data[at + 1 : name_end].decode(), name_end + 1
        if (size := _VALUE_BYTES.get(data[name_end])) is None:
            size, start = int.from_bytes(data[start : start + 2]), start + 2
        at = start + size
        headers[name] = data[start:at].decode(errors="replace")
    return headers
