"""The most tokens that the files in a request can be counted as: by pixels, pages or bytes."""

from __future__ import annotations

import base64
import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

PIXELS_PER_TOKEN = 400
"""Anthropic counts a token for 750 pixels, and OpenAI's small models one for about 416."""

LEAST_TOKENS, MOST_TOKENS = 3_000, 50_000
"""Some models count whole tiles however small the image, and all scale a large one down."""

TOKENS_PER_PAGE = 10_000
"""A page of a PDF is read as its text and as an image, each of up to about half of this."""

_HEADER = 256 * 1024
"""Characters of base64 within which an image has said its size."""

_MOST_INFLATED = 32 * 2**20
_PAGE = re.compile(rb"/Type\s{0,9}/Page\b")
_PACKED_OBJECTS = re.compile(rb"/ObjStm\b.{0,500}?stream\r?\n", re.DOTALL)

MENTIONED = ("image/", "audio", "/pdf")
"""JSON without one of these has no file in it."""


class Media(NamedTuple):
    kind: str
    size: int
    """Of its base64."""

    most_tokens: int


def media_in(value: object) -> Iterator[Media]:
    pending = [value]
    while pending:
        match item := pending.pop():
            case {"type": "base64", "media_type": str(kind), "data": str(data)}:
                pass
            case {"mimeType": str(kind), "data": str(data)}:
                pass
            case {"mime_type": str(kind), "data": str(data)}:
                pass
            case {"input_audio": {"data": str(data)}}:
                kind = "audio/"
            case {"url": str(url)} | {"image_url": str(url)} | {"file_data": str(url)} if (
                url.startswith("data:")
            ):
                kind, _, data = url.removeprefix("data:").partition(",")
            case dict() | list():
                pending += item.values() if isinstance(item, dict) else item
                continue
            case _:
                continue
        yield Media(kind, len(data), _tokens(kind, data) or len(data))


def _tokens(kind: str, data: str) -> int:
    """0 if the file does not say how large it is."""
    with suppress(ValueError, struct.error):
        if kind.startswith("image/") and (pixels := _pixels(_decoded(data[:_HEADER]))):
            return min(LEAST_TOKENS + pixels // PIXELS_PER_TOKEN, MOST_TOKENS)
        if kind.startswith("application/pdf"):
            return TOKENS_PER_PAGE * _pages(_decoded(data))
    return 0


def _decoded(data: str) -> bytes:
    """Google's SDK writes the alphabet for URLs, and this reads both."""
    return base64.urlsafe_b64decode(data + "==")


def _pixels(image: bytes) -> int:
    import imagesize

    width, height = imagesize.get(io.BytesIO(image))
    return int(width * height) if width > 0 and height > 0 else 0


def _pages(pdf: bytes) -> int:
    pages, room = len(_PAGE.findall(pdf)), _MOST_INFLATED
    for start in _PACKED_OBJECTS.finditer(pdf):
        packed = pdf[start.end() : pdf.find(b"endstream", start.end())]
        try:
            objects = zlib.decompressobj().decompress(packed, room)
        except zlib.error:
            return 0
        pages += len(_PAGE.findall(objects))
        if (room := room - len(objects) - len(packed)) <= 0:
            return 0
    return pages
