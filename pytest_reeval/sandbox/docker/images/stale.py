"""Removes the layers that no recent run used."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from pytest_reeval.sandbox.docker.images import REPOSITORY

if TYPE_CHECKING:
    from docker import APIClient


def remove_stale_images(client: APIClient, in_use: Iterable[str]) -> list[str]:
    """Remove the layers that were built here and that none of the images `in_use` needs."""
    needed = set()
    for image in in_use:
        with suppress(OSError):
            layers = client.history(image)  # type: ignore[no-untyped-call]
            needed |= {layer["Id"] for layer in layers}
    removed = []
    for found in client.images(REPOSITORY):
        for tag in found["RepoTags"] if found["Id"] not in needed else ():
            # An image that a container is using stays.
            with suppress(OSError):
                if tag.rpartition("/")[2].startswith(f"{REPOSITORY}:"):
                    client.remove_image(tag)
                    removed.append(tag)
    return removed
