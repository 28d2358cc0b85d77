"""Compares fingerprints that different releases made.

A digest of version 2 is the digest of version 1, followed by a digest of the inputs that version 1
missed. Any two digests can therefore be compared on the inputs that both cover.
"""

from __future__ import annotations

from collections.abc import Mapping

FINGERPRINT_VERSION = 2
DIGEST_LENGTH = 12


def as_version_1(digest: str) -> str:
    return digest[:DIGEST_LENGTH] if len(digest) == 2 * DIGEST_LENGTH else digest


def agree(one: str, other: str) -> bool:
    """Return whether two digests are equal as far as both of them go."""
    return one in (other, as_version_1(other)) or other == as_version_1(one)


def changed_parts(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Return the parts that both fingerprints have, and in which they differ."""
    return [part for part, now in after.items() if not agree(before.get(part, now), now)]
