"""The forms in which a secret gets printed."""

from __future__ import annotations

import base64
import codecs
import json
import re
import struct
from collections.abc import Callable, Iterator
from urllib.parse import quote

from pytest_reeval.results.redaction.search import squeeze

FRAGMENT = 8
"""A part of a secret this long is masked too."""

WORDY_FRAGMENT = 12
"""The same for a part that reads like words, which innocent text is likely to share."""

SHORTEST_LOOSE = 6
"""Fewer letters and digits than this turn up by chance once separators are ignored."""

# Each branch starts with a literal, which lets the engine skip ahead, and cannot backtrack.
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

# What many values share: a vendor's prefix, a URL's scheme and host, the frame of a PEM file.
_PUBLIC = re.compile(
    r"^(?:sk-(?:ant-[a-z]+\d\d|or-v1|proj|svcacct)-|github_pat_|[sr]k_(?:live|test)_)"
    r"|^[a-z+]+://(?:[\w.-]+(?::\d+)?(?:/|$))?|@[\w.-]+(?::\d+)?/|-----[A-Z ]+-----"
)
_WORDS = re.compile(r"(?:[A-Z]?[a-z]++|[ _./:-])+|[A-Z _-]+")
_PRONOUNCEABLE = re.compile(r"(?!.*[b-df-hj-np-tv-xz]{5})(?:.*?[aeiouy]){2}", re.IGNORECASE)


def encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def exact_needles(value: str) -> Iterator[bytes]:
    """The value and its fragments, with their punctuation, as they are and escaped."""
    yield base64.b64encode(encode(value))
    for text in {value, *_fragments(value)}:
        raw = encode(text)
        yield from (raw, encode(json.dumps(text)[1:-1]), encode(repr(text)[1:-1]))
        yield from (repr(raw)[2:-1].encode(), quote(raw).encode(), quote(raw, safe="").encode())
        if not text.isascii():
            yield from (encode(text.upper()), encode(text.lower()))
            yield text.encode("utf-16-le", errors="surrogatepass")


def loose_needles(value: str) -> Iterator[bytes]:
    """The letters and digits of the value, of its encodings, and of their fragments."""
    needles = set()
    for text in {value, *_fragments(value, lambda part: squeeze(encode(part)).decode())}:
        needles |= {encode(form) for form in (text, text[::-1], codecs.encode(text, "rot13"))}
    needles = set(map(squeeze, needles))
    for encoded, size in _encodings(encode(value)):
        whole = squeeze(encoded)
        windows = (whole[at : at + size] for at in range(len(whole) - size + 1))
        needles |= {whole, *filter(_is_varied, windows)}
    return (needle for needle in needles if len(needle) >= SHORTEST_LOOSE)


def _fragments(value: str, tidy: Callable[[str], str] = str) -> Iterator[str]:
    for part in map(tidy, _PUBLIC.split(value)):
        for at in range(len(part)):
            start = part[at : at + FRAGMENT]
            is_wordy = _WORDS.fullmatch(start) and _PRONOUNCEABLE.match(start)
            size = WORDY_FRAGMENT if is_wordy else FRAGMENT
            if at + size <= len(part) and _is_varied(start):
                yield part[at : at + size]


def _is_varied(fragment: str | bytes) -> bool:
    """False for padding, indentation and rules, which any text may have."""
    return len(set(fragment)) > 2


def _encodings(raw: bytes) -> Iterator[tuple[bytes, int]]:
    """Each encoding at each alignment, and the length of a fragment in it."""
    for to_text, group, bits in ((base64.b64encode, 3, 6), (base64.b32encode, 5, 5)):
        for skip in range(group):
            # The characters at both ends also depend on the bytes around the value.
            first, last = -(-skip * 8 // bits), (skip + len(raw)) * 8 // bits
            encoded = to_text(bytes(skip) + raw)
            yield encoded[first:last], FRAGMENT
            yield encoded[first:], FRAGMENT
    yield raw.hex().encode(), 2 * FRAGMENT
    yield b"".join(b"%03o" % byte for byte in raw), 3 * FRAGMENT
    yield b"".join(b"%d" % byte for byte in raw), 2 * FRAGMENT
    for skip in range(2):
        # Left to themselves, od and hexdump print little-endian pairs of bytes.
        pairs = struct.unpack_from(f"<{(len(raw) - skip) // 2}H", raw, skip)
        yield b"".join(b"%04x" % pair for pair in pairs), 2 * (FRAGMENT - 2)
        yield b"".join(b"%06o" % pair for pair in pairs), 3 * (FRAGMENT - 2)
