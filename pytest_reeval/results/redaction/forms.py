"""Lists the forms in which a secret may be printed: escaped, encoded, scrambled or in part.

Each form is a "needle", a byte string for `search.py` to find.
"""

from __future__ import annotations

import base64
import codecs
import html
import json
import re
import string
import struct
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus

from pytest_reeval.results.redaction.search import squeeze
from pytest_reeval.results.redaction.throwaway import COMMON_WORDS

FRAGMENT_LENGTH = 8
"""Any part of a secret that has this many characters is masked too."""

WORDY_FRAGMENT_LENGTH = 12
"""A part that reads like words must be this long, and must keep the value's punctuation."""

LONG_VALUE_LENGTH = 500
"""A longer value is cut into fragments that barely overlap, which keeps start-up quick."""

MIN_ENCODED_LENGTH = 4

MIN_LOOSE_LENGTH = 6
"""Shorter runs of letters and digits occur by chance once separators are ignored."""

# These are the shapes of well-known keys. For speed, each branch starts with a literal that the
# search can skip ahead to, and none can backtrack.
TOKEN_SHAPES = re.compile(
    rb"""
      sk-(?<![\w-]sk-) (?=[\w-]{0,40}[A-Z0-9][a-zA-Z0-9]{11}) [\w-]{32,}+    # Anthropic, OpenAI
    | sk_live_ [a-zA-Z0-9]{24,}+                                             # Stripe
    | gh[pousr]_ [a-zA-Z0-9]{36,}+ | github_pat_ \w{60,}+
    | glpat- [\w-]{20,}+
    | npm_ [a-zA-Z0-9]{36,}+
    | pypi-AgE [\w-]{50,}+
    | hf_ [a-zA-Z0-9]{34,}+
    | xai- [a-zA-Z0-9]{40,}+
    | xox[abeprs]- [0-9] [\w-]{20,}+                                         # Slack
    | AIza(?<![\w+/-]AIza) [\w-]{35} (?![\w-])                               # Google
    | A[KS]IA(?<![\w+/]A[KS]IA) [A-Z2-7]{16} \b                              # AWS
    | eyJ(?<![\w-]eyJ) [\w-]{10,}+ \.eyJ [\w-]{10,}+ \. [\w-]{20,}+          # JWT
    | -----BEGIN\ [A-Z\ ]{0,12} PRIVATE\ KEY----- [a-zA-Z0-9+/=\s\\]{60,}+
    """,
    re.VERBOSE,
)

# These parts are not secret, since many values share them: a vendor's prefix, a URL's scheme and
# host, the first and last lines of a PEM file, and the keys of a JSON object.
_PUBLIC = re.compile(
    r"^(?:sk-(?:ant-[a-z]+\d\d|or-v1|proj|svcacct)-|github_pat_|[sr]k_(?:live|test)_)"
    r"|[a-z+]{2,20}://(?:[\w.-]+(?::\d+)?(?:/|$))?|@[\w.-]+(?::\d+)?/|-----[A-Z ]+-----"
    r'|(?:",\s*)?"\w+":\s*"?'
)
_RUN = re.compile(r"[a-zA-Z0-9]+")
_LETTERS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORDS = re.compile(r"(?:(?:[A-Z][a-z])?(?:[A-Z]?[a-z]{2,}+)*+|[A-Z]+)[0-9]*")
_PRONOUNCEABLE = re.compile(r"(?!.*[b-df-hj-np-tv-xz]{5})(?=(?:.*?[aeiouy]){2})[a-z _./:-]+", re.I)
_SHELL_SPECIAL = re.compile(r"""[ !"$&'()*,;<>?[\\\]^`{|}]""")


def encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def exact_needles(value: str) -> set[bytes]:
    """Return the value and its fragments with their punctuation, both plain and escaped."""
    # The loose search finds these too, unless the value has few ASCII letters and digits.
    texts = {" ".join(value), "\n".join(value), value.upper(), value.lower(), html.escape(value)}
    texts |= {value.replace("'", quoted) for quoted in (r"'\''", "'\"'\"'")}
    texts |= {_SHELL_SPECIAL.sub(r"\\\g<0>", value), quote_plus(encode(value))}
    for text in {value, *_fragments(value)}:
        raw = encode(text)
        texts |= {*_scrambles(text), json.dumps(text)[1:-1], repr(text)[1:-1], repr(raw)[2:-1]}
        texts |= {quote(raw), quote(raw, safe="")}
    utf16 = (value.encode(f"utf-16-{end}", "surrogatepass").strip(b"\0") for end in ("le", "be"))
    return {*map(encode, texts), *utf16, base64.b64encode(encode(value))}


def loose_needles(value: str) -> set[bytes]:
    """Return the value and its fragments with only their letters and digits."""
    texts = {value, *_fragments(value, loose=True)}
    if value.rstrip(string.digits).lower() in COMMON_WORDS:
        # A password such as `postgres16` would match the harmless `postgres:16`.
        texts.remove(value)
    return _long_enough(squeeze(encode(form)) for text in texts for form in _scrambles(text))


def encoded_needles(value: str) -> set[bytes]:
    """Return the value's encodings and their fragments, with only their letters and digits."""
    needles: set[bytes] = set()
    for units in _encodings(encode(value)) if len(value) >= MIN_ENCODED_LENGTH else ():
        starts = range(0, len(units) - FRAGMENT_LENGTH + 1, _step(value))
        windows = (units[at : at + FRAGMENT_LENGTH] for at in starts)
        needles |= {b"".join(part) for part in (units, *filter(_is_varied, windows))}
    return _long_enough(needles)


def _long_enough(needles: Iterable[bytes]) -> set[bytes]:
    return {n for n in needles if len(n) >= (FRAGMENT_LENGTH if n.isdigit() else MIN_LOOSE_LENGTH)}


def _scrambles(text: str) -> tuple[str, ...]:
    return text, text[::-1], codecs.encode(text, "rot13")


def _fragments(value: str, *, loose: bool = False) -> Iterator[str]:
    """Yield the parts of a value that are unlikely to occur in harmless text."""
    for part in _PUBLIC.split(value):
        # Letters inside a random run are not a word, even if they happen to read like one.
        words = _RUN.sub(
            lambda run: run[0] if _WORDS.fullmatch(run[0]) else "0" * len(run[0]), part
        )
        common = _LETTERS.sub(_mark_common, words)
        if loose:
            part, words, common = ("".join(_RUN.findall(text)) for text in (part, words, common))
        for at in range(0, len(part), _step(value)):
            is_wordy = _PRONOUNCEABLE.fullmatch(words[at : at + FRAGMENT_LENGTH])
            end = at + (WORDY_FRAGMENT_LENGTH if is_wordy else FRAGMENT_LENGTH)
            # Skip a fragment that is mostly common words: `postgres1` is also in `postgres:16`.
            is_distinctive = _is_varied(part[at:end]) and 2 * common.count("C", at, end) <= end - at
            if end <= len(part) and is_distinctive and not (is_wordy and loose):
                yield part[at:end]


def _mark_common(word: re.Match[str]) -> str:
    return ("C" if word[0].lower() in COMMON_WORDS else "0") * len(word[0])


def _step(value: str) -> int:
    return FRAGMENT_LENGTH - 1 if len(value) > LONG_VALUE_LENGTH else 1


def _is_varied(fragment: Iterable[object]) -> bool:
    """Return False for padding, indentation and ruled lines, which any text may have."""
    return len(set(fragment)) > 2


def _encodings(raw: bytes) -> Iterator[list[bytes]]:
    """Yield the value in each encoding and at each alignment, cut into units of about one byte."""
    for to_text, group, bits in ((base64.b64encode, 3, 6), (base64.b32encode, 5, 5)):
        for skip in range(group):
            # The characters at both ends also depend on the bytes around the value.
            first, last = -(-skip * 8 // bits), (skip + len(raw)) * 8 // bits
            encoded = to_text(bytes(skip) + raw)
            for text in (encoded[first:last], encoded[first:]):
                yield _cut(squeeze(text), 1)
    for spelling in (b"%02x", b"x%02x", b"0x%02x", b"%03o", b"%d"):
        yield [spelling % byte for byte in raw]
    for skip in range(2):
        # By default, hexdump and od print little-endian pairs of bytes.
        pairs = struct.unpack_from(f"<{(len(raw) - skip) // 2}H", raw, skip)
        yield _cut(b"".join(b"%04x" % pair for pair in pairs), 2)
        yield _cut(b"".join(b"%06o" % pair for pair in pairs), 3)


def _cut(text: bytes, size: int) -> list[bytes]:
    return [text[at : at + size] for at in range(0, len(text), size)]
