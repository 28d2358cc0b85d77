"""Holding what a model says of a run against what it was shown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from pytest_reeval.analysis.digest import Digest, DigestEntry
from pytest_reeval.common.text import printable
from pytest_reeval.results.record import Citation, Claim, ClaimKind

MOST_CLAIMS = 10
MAX_CHARACTERS = 400
"""Of a claim, and of a quote."""

SHORTEST_QUOTE = 8

_NUMBER = re.compile(r"\b\d+(?:\.\d+)?")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_QUOTED = re.compile(r'["“]([^"“”]+)["”]')
_VERDICT = re.compile(r"\b(?:helped|made it worse)\b", re.IGNORECASE)


def _object(**fields: object) -> dict[str, Any]:
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields} | closed


_TEXT = {"type": "string"}
SCHEMA = {
    "type": "array",
    # The quotes come first, so that the model writes a claim to fit them.
    "items": _object(
        cites={"type": "array", "items": _object(id=_TEXT, quote=_TEXT)},
        kind=_TEXT | {"enum": list(get_args(ClaimKind))},
        text=_TEXT,
    ),
}


class _Cite(BaseModel):
    id: str
    quote: str


class _Said(BaseModel):
    cites: list[_Cite]
    kind: ClaimKind
    text: str


def supported(said: Iterable[object], digest: Digest) -> list[Claim]:
    """The claims that hold, in the order of their kinds."""
    entries = {entry.id: entry for entry in (*digest.facts, *digest.evidence)}
    claims = [claim for each in said if (claim := _checked(each, entries))]
    return sorted(claims[:MOST_CLAIMS], key=lambda claim: get_args(ClaimKind).index(claim.kind))


def _checked(value: object, entries: Mapping[str, DigestEntry]) -> Claim | None:
    try:
        said = _Said.model_validate(value)
    except ValidationError:
        return None
    cites = [_citation(cite, entries) for cite in said.cites]
    if not cites or None in cites:
        return None
    text, source = _spaced(said.text), _spaced(" ".join(str(entries[c.id]) for c in said.cites))
    if not 0 < len(text) <= MAX_CHARACTERS or not _numbers(text) <= _numbers(source):
        return None
    phrases = (*_QUOTED.findall(text), *_VERDICT.findall(text))
    if any(phrase.rstrip(",.").lower() not in source.lower() for phrase in phrases):
        return None
    return Claim(kind=said.kind, text=printable(text), cites=list(filter(None, cites)))


def _citation(cite: _Cite, entries: Mapping[str, DigestEntry]) -> Citation | None:
    entry, quote = entries.get(cite.id), _spaced(cite.quote)
    if not entry or len(quote) < min(SHORTEST_QUOTE, len(_spaced(entry.text))):
        return None
    # "1 of 20 attempts" is no quote of "11 of 20 attempts".
    if quote not in _spaced(str(entry)) or not _numbers(quote) <= _numbers(str(entry)):
        return None
    quote = quote[:MAX_CHARACTERS]
    return Citation(id=entry.id, about=entry.about, quote=quote, attempt=entry.attempt)


def _numbers(text: str) -> set[float]:
    return set(map(float, _NUMBER.findall(_THOUSANDS.sub("", text))))


def _spaced(text: str) -> str:
    return " ".join(text.split())
