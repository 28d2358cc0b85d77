"""Keeping the values that are known to be secret out of the files that a sandbox is given.

Unlike a report, a file must still work afterwards. So only a whole value is masked here, and never
a fragment of one, or text that merely has the shape of a token, as a test's fixture may.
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
from pathlib import Path
from typing import IO
from urllib.parse import quote

from pytest_reeval.results.redaction.redactor import REDACTED, Redactor
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.host import Host
from pytest_reeval.spec.text import comma_separated

_CHUNK = 2**20
_SHORT = 8
"""A value shorter than this turns up by chance, inside other words and in encoded data."""

_WORD = 8
_STRIDE = 3
_LONG = _WORD * (_STRIDE + 1) - 1
"""Wherever text this long lies, it covers one of every `_STRIDE` aligned words."""


class KnownSecrets:
    def __init__(self, values: Iterable[str]) -> None:
        spellings = sorted({each for value in values for each in _spellings(value)}, key=len)
        self._short = [each for each in spellings if len(each) < _LONG]
        self._long = spellings[len(self._short) :]
        self._overlap = max(map(len, spellings), default=0)
        self._pattern = re.compile(b"|".join(map(_pattern, reversed(spellings))))
        # The end of a key is its random part, so other text seldom has one of these words.
        tails = (each[-_LONG:] for each in self._long)
        pieces = (tail[at : at + _WORD] for tail in tails for at in range(_LONG - _WORD + 1))
        self._words = frozenset(memoryview(b"".join(pieces)).cast("Q"))

    @staticmethod
    def of(host: Host) -> KnownSecrets:
        """All that the host knows of, but for those that are exposed on purpose."""
        return _known(frozenset(host.variables.items()), host.declared, host.exposed)

    @staticmethod
    def among(variables: Mapping[str, str], declared: Iterable[str]) -> KnownSecrets:
        return _known(frozenset(variables.items()), frozenset(declared), frozenset())

    def __bool__(self) -> bool:
        return bool(self._overlap)

    def are_in(self, stream: IO[bytes] | io.BufferedIOBase) -> bool:
        data = b""
        while self and (chunk := stream.read(_CHUNK)):
            data = data[-self._overlap :] + chunk
            if self._may_be_in(data) and self._pattern.search(data):
                return True
        return False

    def are_in_history(self, git_folder: Path) -> bool:
        """Git compresses what it stores, so its files do not show what they hold."""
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
        if not self._may_be_in(data):
            return data
        if b"\0" not in data:
            return self._pattern.sub(REDACTED.encode(), data)
        # A binary format counts its bytes.
        return self._pattern.sub(lambda found: b"*" * len(found[0]), data)

    def _may_be_in(self, data: bytes) -> bool:
        """Many times quicker than the pattern, however many keys there are."""
        words = memoryview(data)[: len(data) - len(data) % _WORD].cast("Q")[::_STRIDE]
        has_word = bool(self._words) and not self._words.isdisjoint(words)
        return any(each in data for each in (*self._short, *(self._long if has_word else ())))


def note_on(masked: Iterable[str]) -> str:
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
    return KnownSecrets(Redactor(variables, declared).values - allowed)


def _spellings(value: str) -> Iterator[bytes]:
    """As it is, and as config files write it: in JSON, in a URL, in UTF-16 and in base64."""
    raw = value.encode(errors="surrogateescape")
    yield raw
    if len(raw) < _SHORT:
        return
    yield json.dumps(value)[1:-1].encode()
    yield quote(raw, safe="").encode()
    yield value.encode("utf-16-le", "surrogatepass").rstrip(b"\0")
    for skip in range(3):
        # The characters at both ends also depend on the bytes around the value.
        first, last = -(-skip * 8 // 6), (skip + len(raw)) * 8 // 6
        yield base64.b64encode(bytes(skip) + raw)[first:last]


def _pattern(spelling: bytes) -> bytes:
    escaped = re.escape(spelling)
    return escaped if len(spelling) >= _SHORT else rb"(?<!\w)%s(?!\w)" % escaped
