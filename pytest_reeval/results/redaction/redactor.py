"""Masks secrets in text, bytes, JSON and patches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, TypeVar, cast

from pytest_reeval.results.patch import binary_contents, split_patch, split_syntax
from pytest_reeval.results.redaction import throwaway
from pytest_reeval.results.redaction.forms import (
    TOKEN_SHAPES,
    encode,
    encoded_needles,
    exact_needles,
    loose_needles,
)
from pytest_reeval.results.redaction.search import LooseSearch, Search, Span, merge
from pytest_reeval.results.redaction.secret_values import Where, secret_values

T = TypeVar("T")

REDACTED = "[REDACTED]"

MAX_NESTING = 200
"""JSON that is nested deeper than this is masked unread."""

_MASK = REDACTED.encode()
_KEYS = object()
_FIXED_WORDS = {_KEYS, "outcome", "status", "kind", "type", "role", "phase", "cause"}
"""What stands there is a word of a format, such as `pass`, even if a password is the same word."""


class Redactor:
    """Masks known token shapes, and the values of `declared` and of secret-looking variables."""

    def __init__(
        self, variables: Mapping[str, str], declared: Iterable[str] = (), *, of_work: bool = False
    ) -> None:
        self._variables, self._declared = variables, frozenset(declared)
        self._secrets = secret_values(variables, self._declared)
        places = [(each, each.in_work if of_work else each.in_output) for each in self._secrets]
        self._placed = [(each, where) for each, where in places if where is not Where.ANYWHERE]
        self._anywhere = frozenset(e.value for e, where in places if where is Where.ANYWHERE)
        # Once it is encoded, a word is nobody's name.
        self._encoded = frozenset(e.value for e, where in places if where is not Where.AS_A_SETTING)
        self._words = {each.value for each, _ in self._placed} - self._anywhere
        self._last_patch = b"", b""

    @cached_property
    def of_work(self) -> Redactor:
        """For what a judge is shown, in which a secret that reads like a name may be a name."""
        return Redactor(self._variables, self._declared, of_work=True)

    @property
    def values(self) -> frozenset[str]:
        """The values that are secret wherever they stand."""
        return frozenset(e.value for e in self._secrets if e.in_work is not Where.AS_A_SETTING)

    def text(self, s: str) -> str:
        return _decode(self.data(encode(s)))

    def data(self, b: bytes) -> bytes:
        return self._mask([b])[0]

    def json(self, value: T) -> T:
        """A masked copy. Strings under one key are read as one text, as a stream's chunks are."""
        streams: dict[object, list[bytes]] = defaultdict(list)

        def note(key: object, s: str) -> str:
            if not is_fixed(key, s):
                streams[key].append(encode(s))
            return s

        def is_fixed(key: object, s: str) -> bool:
            return s in self._words and key in _FIXED_WORDS

        copy = _map_strings(value, note)
        masked = {key: self._mask(pieces) for key, pieces in streams.items()}
        if masked != streams:
            rest = {key: iter(pieces) for key, pieces in masked.items()}
            copy = _map_strings(
                value, lambda key, s: s if is_fixed(key, s) else _decode(next(rest[key]))
            )
        return cast(T, copy)

    def patch(self, raw: bytes) -> bytes:
        """A patch that is still well formed. A note replaces a binary file that holds a secret."""
        # A single turn's patch is also its attempt's, and is asked for three times in a row.
        if (last := self._last_patch)[0] != raw:
            last = self._last_patch = raw, self._mask_patch(raw)
        return last[1]

    def _mask_patch(self, raw: bytes) -> bytes:
        files = []
        for file in split_patch(raw):
            text, marker, binary = file.raw.partition(b"\nGIT binary patch\n")
            parts = split_syntax(text)
            parts[::2] = self._mask(parts[::2])
            text = b"".join(parts)
            if binary and (reason := self._objection(binary)):
                names = text.partition(b"\n")[0].removeprefix(b"diff --git ")
                files.append(b"# %s binary file left out, %s: %s\n" % (_MASK, reason, names))
            else:
                files.append(text + marker + binary)
        return b"".join(files)

    def _objection(self, binary: bytes) -> bytes | None:
        try:
            holds_secret = any(map(self._find, binary_contents(binary)))
        except ValueError:
            return b"as it is cut short or too large to check"
        return b"as it holds a secret" if holds_secret else None

    def _find(self, data: bytes) -> list[Span]:
        shapes = TOKEN_SHAPES.finditer(data)
        spans = [key.span() for key in shapes if not throwaway.is_documentation_key(key[0])]
        for secret, where in self._placed:
            spans += secret.spans(data, where)
        for search in _searches(self._anywhere, self._encoded):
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


@lru_cache(maxsize=16)
def _searches(anywhere: frozenset[str], encoded: frozenset[str]) -> tuple[Search, ...]:
    if not encoded:
        return ()
    loose = (*map(loose_needles, anywhere), *map(encoded_needles, encoded))
    return Search(chain.from_iterable(map(exact_needles, anywhere))), LooseSearch(chain(*loose))


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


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
