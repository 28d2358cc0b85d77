"""Helpers for JSON that may have any shape. None of them raises on an unexpected one."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]


def load(data: str | bytes | bytearray) -> Any:
    """Parse JSON, or return None if it is not valid."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def dig(data: object, *path: str) -> Any:
    """Follow keys through nested objects, and return None if one is missing."""
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def count(data: object, *path: str) -> int:
    """Return the positive number at a path as an integer, or 0 if there is none."""
    value = dig(data, *path)
    return int(value) if type(value) in (int, float) and 0 < value < 2**53 else 0


def items(data: object, key: str) -> list[Any]:
    """Return the list under a key, or an empty list if there is none."""
    value = dig(data, key)
    return value if isinstance(value, list) else []


def merged(base: object, patch: Mapping[str, Any]) -> Json:
    """Apply a JSON merge patch (RFC 7386), in which objects are merged and null removes a field."""
    result = dict(base) if isinstance(base, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key), value) if isinstance(value, dict) else value
    return result
