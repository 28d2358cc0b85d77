"""Masks secrets in text, bytes, JSON and patches."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar, cast

from pytest_reeval.results.redaction import git_patch, throwaway
from pytest_reeval.results.redaction.forms import TOKEN_SHAPES, encode, exact_needles, loose_needles
from pytest_reeval.results.redaction.search import LooseSearch, Search, Span, merge
from pytest_reeval.spec.secret_names import looks_secret

T = TypeVar("T")

REDACTED = "[REDACTED]"

SHORTEST_DECLARED = 4
SHORTEST_UNDECLARED = 8

MAX_NESTING = 200
"""JSON that is nested deeper than this is masked unread."""

_MASK = REDACTED.encode()
_KEYS = object()


class Redactor:
    """Masks known token shapes, and the values of `declared` and of secret-looking variables.

    A throwaway value is no secret. One that is only guessed to be a secret, and is an ordinary
    word, is masked only where it stands as a password.
    """

    def __init__(self, variables: Mapping[str, str], declared: Iterable[str] = ()) -> None:
        stated = {variables.get(name, "").strip() for name in declared}
        guessed = dict(_guessed(variables))
        self._values = frozenset(
            [v for v in stated if len(v) >= SHORTEST_DECLARED and v not in throwaway.COMMON_WORDS]
            + [value for value in guessed.values() if not throwaway.is_one_word(value)]
        )
        self._words = [
            _as_a_password(name, value)
            for name, value in guessed.items()
            if value not in self._values
        ]
        self._last_patch = b"", b""

    @property
    def values(self) -> frozenset[str]:
        """The values that are secret wherever they stand."""
        return self._values

    def text(self, s: str) -> str:
        return _decode(self.data(encode(s)))

    def data(self, b: bytes) -> bytes:
        return self._mask([b])[0]

    def json(self, value: T) -> T:
        """A masked copy. Strings under one key are read as one text, as a stream's chunks are."""
        streams: dict[object, list[bytes]] = defaultdict(list)

        def note(key: object, s: str) -> str:
            streams[key].append(encode(s))
            return s

        copy = _map_strings(value, note)
        masked = {key: self._mask(pieces) for key, pieces in streams.items()}
        if masked != streams:
            rest = {key: iter(pieces) for key, pieces in masked.items()}
            copy = _map_strings(value, lambda key, _: _decode(next(rest[key])))
        return cast(T, copy)

    def patch(self, raw: bytes) -> bytes:
        """A patch that is still well formed. A note replaces a binary file that holds a secret."""
        # A single turn's patch is also its attempt's, and is asked for three times in a row.
        if (last := self._last_patch)[0] != raw:
            last = self._last_patch = raw, self._mask_patch(raw)
        return last[1]

    def _mask_patch(self, raw: bytes) -> bytes:
        files = []
        for text, binary in git_patch.split_files(raw):
            parts = git_patch.split_syntax(text)
            parts[::2] = self._mask(parts[::2])
            text = b"".join(parts)
            if binary and (reason := self._objection(binary)):
                names = text.partition(b"\n")[0].removeprefix(b"diff --git ")
                files.append(b"# %s binary file left out, %s: %s\n" % (_MASK, reason, names))
            else:
                files.append(text + binary)
        return b"".join(files)

    def _objection(self, binary: bytes) -> bytes | None:
        try:
            holds_secret = any(map(self._find, git_patch.binary_contents(binary)))
        except ValueError:
            return b"as it is cut short or too large to check"
        return b"as it holds a secret" if holds_secret else None

    def _find(self, data: bytes) -> list[Span]:
        shapes = TOKEN_SHAPES.finditer(data)
        spans = [key.span() for key in shapes if not throwaway.is_documentation_key(key[0])]
        for word in self._words:
            spans += (match.span(match.lastindex or 0) for match in word.finditer(data))
        for search in _searches(self._values):
            spans += search.find(data)
        return spans and merge(sorted(spans))

    def _mask(self, pieces: Sequence[bytes]) -> Sequence[bytes]:
        """Search the pieces as the lines of one text, and mask each one's share of a secret."""
        ahead = self._find(b"\n".join(pieces))[::-1]
        if not ahead:
            return pieces
        masked, offset = [], 0
        for piece in pieces:
            kept, done = [], 0
            while ahead and ahead[-1][0] < offset + len(piece):
                start, end = (max(0, at - offset) for at in ahead[-1])
                if end > 0 and piece:
                    kept.append(piece[done:start])
                    done = end
                if end > len(piece):
                    break
                ahead.pop()
            masked.append(_MASK.join([*kept, piece[done:]]))
            offset += len(piece) + 1
        return masked


def _guessed(variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The variables that nobody declared as secrets, but whose names and values say so."""
    public = throwaway.public_words(variables)
    for name in filter(looks_secret, variables):
        value = variables[name].strip()
        is_harmless = _is_path(value) or throwaway.is_throwaway(value, public)
        if len(value) >= SHORTEST_UNDECLARED and not is_harmless:
            yield name, value


def _as_a_password(name: str, word: str) -> re.Pattern[bytes]:
    """Finds the word after the name of its variable, and as the password of a URL."""
    return re.compile(encode(rf"{re.escape(name)}\W{{1,8}}({word})\b|:({word})@"))


@lru_cache(maxsize=16)
def _searches(values: frozenset[str]) -> tuple[Search, ...]:
    if not values:
        return ()
    return (
        Search(chain.from_iterable(map(exact_needles, values))),
        LooseSearch(chain.from_iterable(map(loose_needles, values))),
    )


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _is_path(value: str) -> bool:
    """True for the likes of GOOGLE_APPLICATION_CREDENTIALS, which say where a secret is."""
    if value.startswith("/run/secrets/"):  # Docker's own place for them, inside a container.
        return True
    return "/" in value and os.path.exists(os.path.expanduser(value))


def _map_strings(
    value: Any, change: Callable[[object, str], object], key: object = None, depth: int = 0
) -> Any:
    if depth > MAX_NESTING:
        return REDACTED
    if isinstance(value, str):
        return change(key, value)
    if isinstance(value, dict):
        return {
            _map_strings(name, change, _KEYS): _map_strings(item, change, name, depth + 1)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_strings(item, change, key, depth + 1) for item in value]
    return value
