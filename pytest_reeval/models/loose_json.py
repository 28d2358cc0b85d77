"""Reading JSON that may be of any shape, without an exception."""

from __future__ import annotations

import json
from typing import Any

Json = dict[str, Any]


def load(data: str | bytes | bytearray) -> Any:
    """JSON, or None if it is not."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def dig(data: object, *path: str) -> Any:
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def count(data: object, *path: str) -> int:
    value = dig(data, *path)
    return int(value) if type(value) in (int, float) and 0 < value < 2**53 else 0


def items(data: object, key: str) -> list[Any]:
    value = dig(data, key)
    return value if isinstance(value, list) else []
