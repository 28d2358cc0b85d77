"""Keeps known secret values out of the files that a sandbox is given.

Unlike a report, a file must still work afterwards. Only a whole value is masked, and never a
fragment of one or text that merely looks like a token, as a test's fixture may.
"""

from __future__ import annotations

import base64
import functools
import io
import json
import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO
from urllib.parse import quote

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.common.text import comma_separated
from pytest_reeval.results.redaction import Redactor
from pytest_reeval.results.redaction.search import Span, merge
from pytest_reeval.results.redaction.secret_values import (
    CONTEXT_BYTES,
    SecretValue,
    Where,
    secret_values,
)

MASK = b"REDACTED"
"""Without brackets, the mask is as valid as the value was in YAML, in a URL and in a shell."""

_CHUNK_BYTES = 2**20
_SPACES = b" \t\r\n"
_SHORT_BYTES = 8
"""A value shorter than this turns up by chance, inside other words and in encoded data."""

_WORD_BYTES = 8
_STRIDE = 3
_LONG_BYTES = _WORD_BYTES * (_STRIDE + 1) - 1
"""Text of this length always covers one of the aligned words that are sampled, one per stride."""


@dataclass(frozen=True)
class _Spelling:
    """One way in which a file may write a secret."""

    text: bytes
    is_base64: bool = False

    @functools.cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """A pattern that allows for wrapped base64, and for a key's indented or CRLF lines."""
        parts = re.findall(rb".", self.text) if self.is_base64 else self.text.split()
        escaped = (rb"(?:\r?\n[ \t]*)?" if self.is_base64 else rb"\s+").join(map(re.escape, parts))
        is_short = len(self.text) < _SHORT_BYTES
        return re.compile(rb"(?<!\w)%s(?!\w)" % escaped if is_short else escaped)


class KnownSecrets:
    def __init__(self, values: Iterable[str], placed: Iterable[SecretValue] = ()) -> None:
        """`values` are masked anywhere, and each of `placed` only in the contexts that it names."""
        self._placed = list(placed)
        passwords = (each.value for each in self._placed if each.in_work is Where.AS_A_PASSWORD)
        spellings = chain(*map(_spellings, values), *map(_encodings, passwords))
        self._spellings = {each: each.text.translate(None, _SPACES) for each in spellings}
        self._short = [each for each, text in self._spellings.items() if len(text) < _LONG_BYTES]
        texts = [*self._spellings.values(), *(each.value for each in self._placed)]
        self._overlap = max((2 * len(text) + CONTEXT_BYTES for text in texts), default=0)
        # The end of a key is its random part, so other text seldom has one of these words.
        tails = [text[-_LONG_BYTES:] for text in self._spellings.values()]
        starts = range(_LONG_BYTES - _WORD_BYTES + 1)
        long_tails = (tail for tail in tails if len(tail) == _LONG_BYTES)
        pieces = (tail[at : at + _WORD_BYTES] for tail in long_tails for at in starts)
        self._words = frozenset(memoryview(b"".join(pieces)).cast("Q"))

    @staticmethod
    def of(host: Host) -> KnownSecrets:
        """Return the secrets that the host knows of, except those that are exposed on purpose."""
        return _known(frozenset(host.variables.items()), host.declared, host.exposed)

    @staticmethod
    def among(variables: Mapping[str, str], declared: Iterable[str]) -> KnownSecrets:
        """Return the secrets to mask before hashing, where a password is masked in any context."""
        return KnownSecrets(Redactor(variables, declared).values)

    def __bool__(self) -> bool:
        return bool(self._overlap)

    def are_in(self, stream: IO[bytes] | io.BufferedIOBase) -> bool:
        data = b""
        while self and (chunk := stream.read(_CHUNK_BYTES)):
            data = data[-self._overlap :] + chunk
            if any(self._find(data)):
                return True
        return False

    def are_in_history(self, git_folder: Path) -> bool:
        """Search a repository's objects through git, since their files are compressed."""
        with subprocess.Popen(
            ["git", "cat-file", "--batch-all-objects", "--batch", "--buffer", "--unordered"],
            env={"PATH": os.environ.get("PATH", os.defpath), "GIT_DIR": str(git_folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as git:
            assert git.stdout
            return self.are_in(git.stdout)

    def refuse_history(self, git_folder: Path, code: Code, fix: str) -> None:
        if self and self.are_in_history(git_folder):
            problem = "has a secret's value in its history, where it cannot be masked"
            raise ReevalError(code, f"{git_folder} {problem}. {fix}")

    def masked(self, data: bytes) -> bytes:
        found = dict(self._find(data)) if self else {}
        in_base64 = {start for (start, _), is_base64 in found.items() if is_base64}
        is_binary, done = bool(found) and b"\0" in data, 0
        parts: list[bytes] = []
        for start, end in merge(sorted(found)):
            parts += data[done:start], _mask(data[start:end], start in in_base64, is_binary)
            done = end
        return b"".join([*parts, data[done:]])

    def _find(self, data: bytes) -> Iterator[tuple[Span, bool]]:
        """Yield each span that holds a secret, and whether the secret is in base64 there."""
        for secret in self._placed:
            yield from ((span, False) for span in secret.spans(data, secret.in_work))
        # Sampling words first is many times quicker than the patterns, with any number of keys.
        dense = data.translate(None, _SPACES)
        words = memoryview(dense)[: len(dense) - len(dense) % _WORD_BYTES].cast("Q")[::_STRIDE]
        has_word = bool(self._words) and not self._words.isdisjoint(words)
        for each in self._spellings if has_word else self._short:
            if self._spellings[each] in dense:
                yield from ((found.span(), each.is_base64) for found in each.pattern.finditer(data))


def masking_warning(masked: Iterable[str]) -> str:
    """Return the warning for files in which a secret was masked."""
    return (
        f"a secret's value is masked in the sandbox's copy of {comma_separated(masked)}. "
        "If the agent needs it there, declare it with secret(NAME, expose=True)."
    )


@functools.lru_cache(maxsize=16)
def _known(
    pairs: frozenset[tuple[str, str]], declared: frozenset[str], exposed: frozenset[str]
) -> KnownSecrets:
    variables = dict(pairs)
    allowed = {variables.get(name, "").strip() for name in exposed}
    # The password in an exposed URL is exposed with it.
    allowed |= {each.value for each in secret_values(variables, ()) if each.name in exposed}
    secrets = [each for each in secret_values(variables, declared) if each.value not in allowed]
    return KnownSecrets(
        (each.value for each in secrets if each.in_work is Where.ANYWHERE),
        (each for each in secrets if each.in_work is not Where.ANYWHERE),
    )


def _mask(found: bytes, is_base64: bool, is_binary: bool) -> bytes:
    """Return a mask that keeps the file valid: base64 decodes, numbers parse and offsets hold."""
    if is_base64:
        return re.sub(rb"\S", b"A", found)
    if found.isdigit():
        return b"9" * len(found)
    return b"*" * len(found) if is_binary else MASK


def _spellings(value: str) -> Iterator[_Spelling]:
    """Yield a value as it is, and as config files write it in JSON, URLs, UTF-16 and base64."""
    yield _Spelling(raw := value.encode(errors="surrogateescape"))
    if len(raw) >= _SHORT_BYTES:
        yield _Spelling(json.dumps(value)[1:-1].encode())
        yield _Spelling(quote(raw, safe="").encode())
        yield from _encodings(value)


def _encodings(value: str) -> Iterator[_Spelling]:
    raw = value.encode(errors="surrogateescape")
    yield _Spelling(value.encode("utf-16-le", "surrogatepass").rstrip(b"\0"))
    for skip in range(3):
        # The characters at both ends also depend on the bytes around the value.
        first, last = -(-skip * 8 // 6), (skip + len(raw)) * 8 // 6
        yield _Spelling(base64.b64encode(bytes(skip) + raw)[first:last], is_base64=True)
