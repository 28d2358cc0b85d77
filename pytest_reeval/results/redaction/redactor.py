"""Masks secrets in text, bytes, JSON and patches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, TypeVar, cast

from pytest_reeval.results.patch import binary_contents, split_patch, split_syntax
from pytest_reeval.results.redaction import forms, throwaway
from pytest_reeval.results.redaction.search import LooseSearch, Search, Span, merge
from pytest_reeval.results.redaction.secret_values import Where, secret_values

T = TypeVar("T")

REDACTED = "[REDACTED]"

MAX_NESTING = 200
"""JSON that is nested deeper than this is masked unread."""

_MASK = REDACTED.encode()
_KEYS = object()
_FIXED_WORDS = {_KEYS, "outcome", "status", "kind", "type", "role", "phase", "cause"}
"""JSON keys, and the values under these keys, are words of our own formats. A value such as `pass`
stays there even if a password is the same word."""


class Redactor:
    """Masks known shapes of keys, and the values of `declared` and secret-looking variables."""

    def __init__(
        self, variables: Mapping[str, str], declared: Iterable[str] = (), *, of_work: bool = False
    ) -> None:
        self._variables, self._declared = variables, frozenset(declared)
        self._secrets = secret_values(variables, self._declared)
        places = [(each, each.in_work if of_work else each.in_output) for each in self._secrets]
        self._placed = [(each, where) for each, where in places if where is not Where.ANYWHERE]
        self._anywhere = frozenset(e.value for e, where in places if where is Where.ANYWHERE)
        # An encoded value cannot be mistaken for an ordinary word, so it is masked anywhere.
        self._encoded = frozenset(e.value for e, where in places if where is not Where.AS_A_SETTING)
        self._words = {each.value for each, _ in self._placed} - self._anywhere
        self._last_patch = b"", b""

    @cached_property
    def of_work(self) -> Redactor:
        """A redactor for what a judge is shown. It masks less, because a secret that reads like a
        name may also be a name in the agent's code."""
        return Redactor(self._variables, self._declared, of_work=True)

    @property
    def values(self) -> frozenset[str]:
        """The secrets' values, except those that are masked only where their variable is set."""
        return frozenset(e.value for e in self._secrets if e.in_work is not Where.AS_A_SETTING)

    def text(self, s: str) -> str:
        return _decode(self.data(forms.encode(s)))

    def data(self, b: bytes) -> bytes:
        return self._mask([b])[0]

    def json(self, value: T) -> T:
        """Return a masked copy. All strings under the same key are searched as one text, because a
        stream's chunks may split a secret between them."""
        streams: dict[object, list[bytes]] = defaultdict(list)

        def collect(key: object, s: str) -> str:
            if not is_fixed(key, s):
                streams[key].append(forms.encode(s))
            return s

        def is_fixed(key: object, s: str) -> bool:
            return s in self._words and key in _FIXED_WORDS

        copy = _map_strings(value, collect)
        masked = {key: self._mask(pieces) for key, pieces in streams.items()}
        if masked != streams:
            rest = {key: iter(pieces) for key, pieces in masked.items()}
            copy = _map_strings(
                value, lambda key, s: s if is_fixed(key, s) else _decode(next(rest[key]))
            )
        return cast(T, copy)

    def patch(self, raw: bytes) -> bytes:
        """Return a masked patch that is still well formed. A note replaces any binary file that
        holds a secret."""
        # An attempt with one turn asks for the same patch three times in a row, and masking takes
        # about 50 ms for each megabyte.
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
            if binary and (reason := self._why_left_out(binary)):
                names = text.partition(b"\n")[0].removeprefix(b"diff --git ")
                files.append(b"# %s binary file left out, %s: %s\n" % (_MASK, reason, names))
            else:
                files.append(text + marker + binary)
        return b"".join(files)

    def _why_left_out(self, binary: bytes) -> bytes | None:
        try:
            holds_secret = any(map(self._find, binary_contents(binary)))
        except ValueError:
            return b"as it is cut short or too large to check"
        return b"as it holds a secret" if holds_secret else None

    def _find(self, data: bytes) -> list[Span]:
        shapes = forms.TOKEN_SHAPES.finditer(data)
        spans = [key.span() for key in shapes if not throwaway.is_documentation_key(key[0])]
        for secret, where in self._placed:
            spans += secret.spans(data, where)
        for search in _searches(self._anywhere, self._encoded):
            spans += search.find(data)
        return spans and merge(sorted(spans))

    def _mask(self, pieces: Sequence[bytes]) -> Sequence[bytes]:
        """Search the pieces as the lines of one text, and mask each piece's part of a secret."""
        remaining = self._find(b"\n".join(pieces))[::-1]
        if not remaining:
            return pieces
        masked, offset = [], 0
        for piece in pieces:
            kept, done = [], 0
            while remaining and remaining[-1][0] < offset + len(piece):
                start, end = (max(0, at - offset) for at in remaining[-1])
                if end > 0 and piece:
                    kept.append(piece[done:start])
                    done = end
                if end > len(piece):
                    break
                remaining.pop()
            masked.append(_MASK.join([*kept, piece[done:]]))
            offset += len(piece) + 1
        return masked


@lru_cache(maxsize=16)
def _searches(anywhere: frozenset[str], encoded: frozenset[str]) -> tuple[Search, ...]:
    if not encoded:
        return ()
    loose = (*map(forms.loose_needles, anywhere), *map(forms.encoded_needles, encoded))
    return Search(chain(*map(forms.exact_needles, anywhere))), LooseSearch(chain(*loose))


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _map_strings(
    value: Any, change: Callable[[object, str], object], key: object = None, depth: int = 0
) -> Any:
    """Return a copy of a JSON value in which each string is replaced by `change(key, string)`."""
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
