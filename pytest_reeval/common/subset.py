"""Comparing a call's arguments. The mock server takes this file with it into the sandbox."""

from __future__ import annotations


def is_subset(wanted: object, given: object) -> bool:
    """A mapping may have more keys, at any depth. All else is equal as JSON, with no coercion."""
    if isinstance(wanted, dict):
        return isinstance(given, dict) and all(
            key in given and is_subset(value, given[key]) for key, value in wanted.items()
        )
    if isinstance(wanted, list):
        is_as_long = isinstance(given, list) and len(wanted) == len(given)
        return is_as_long and all(map(is_subset, wanted, given))  # type: ignore[call-overload]
    return wanted == given and isinstance(wanted, bool) == isinstance(given, bool)
