"""Finds, creates and removes the volumes that hold the runtime and the agents' CLIs.

A volume cannot be renamed or labelled once it is filled. So each is filled under a name of its own,
and counts only when an empty volume with the same name and `-ready` has been created after it.
"""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from docker import APIClient

LABEL = "pytest-reeval.volume"
"""Its value is the volume's key, which is a name and a hash of what the volume is made from."""

_READY = "-ready"


def find(client: APIClient, key: str) -> str | None:
    """Return the name of a filled volume with this key."""
    names = _labels_by_name(client, f"{LABEL}={key}")
    return min((name for name in names if name + _READY in names), default=None)


@contextmanager
def filling(client: APIClient, key: str, labels: Mapping[str, str]) -> Iterator[str]:
    """Yield a new volume's name. `find` returns it only once the block has ended well."""
    name = f"{key}-{secrets.token_hex(3)}"
    client.create_volume(name, labels={LABEL: key, **labels})
    try:
        yield name
    except BaseException:
        remove(client, name)
        raise
    client.create_volume(name + _READY, labels={LABEL: key})


def unfinished(client: APIClient) -> list[dict[str, Any]]:
    """Return the volumes that are being filled, or whose owner died while it filled them."""
    names = _labels_by_name(client, LABEL)
    return [
        {"Id": name, "Labels": labels}
        for name, labels in names.items()
        if not name.endswith(_READY) and name + _READY not in names
    ]


def remove_stale(client: APIClient, in_use: Collection[str]) -> list[str]:
    """Remove the filled volumes that are not `in_use` and that no container has mounted."""
    marks = (name for name in _labels_by_name(client, LABEL) if name.endswith(_READY))
    names = (mark.removesuffix(_READY) for mark in marks)
    return [name for name in names if name not in in_use and remove(client, name)]


def remove(client: APIClient, name: str) -> bool:
    """Remove a volume and its mark. Return False if the engine refuses, as it does in use."""
    try:
        client.remove_volume(name)
    except OSError as error:
        if getattr(error, "status_code", None) != 404:
            return False
    with suppress(OSError):  # An unfinished volume has no mark.
        client.remove_volume(name + _READY)
    return True


def _labels_by_name(client: APIClient, label: str) -> dict[str, dict[str, str]]:
    listed = client.volumes(filters={"label": label})["Volumes"] or ()
    return {volume["Name"]: volume["Labels"] for volume in listed}
