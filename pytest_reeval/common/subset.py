"""Comparing a call's arguments. This file is also copied into the sandbox for the mock server."""

from __future__ import annotations


def is_subset(wanted: object, given: object) -> bool:
    """Return whether `given` has all that `wanted` has.

    A mapping may have more keys, at any depth. Other values must be equal as JSON, with no
    coercion.
    """
    if isinstance(wanted, dict):
        return isinstance(given, dict) and all(
            key in given and is_subset(value, given[key]) for key, value in wanted.items()
        )
    if isinstance(wanted, list):
        is_as_long = isinstance(given, list) and len(wanted) == len(given)
        return is_as_long and all(map(is_subset, wanted, given))  # type: ignore[call-overload]
    return wanted == given and isinstance(wanted, bool) == isinstance(given, bool)
