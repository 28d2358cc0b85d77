"""The most tokens that the images in a request can be counted as, which goes by their pixels."""

from __future__ import annotations

import base64
import io
import struct
from collections.abc import Iterator

PIXELS_PER_TOKEN = 400
"""Anthropic counts a token for 750 pixels, and OpenAI's small models one for about 416."""

LEAST_TOKENS, MOST_TOKENS = 3_000, 50_000
"""Some models count whole tiles however small the image, and all scale a large one down."""

_HEADER = 256 * 1024
"""Characters of base64 within which a file has said its size."""


def image_tokens(value: object) -> Iterator[tuple[str, int]]:
    """The base64 of each image whose size can be read, with its tokens."""
    pending = [value]
    while pending:
        match item := pending.pop():
            case {"type": "base64", "media_type": str(kind), "data": str(data)}:
                pass
            case {"mimeType": str(kind), "data": str(data)}:
                pass
            case {"url": str(url)} | {"image_url": str(url)} if url.startswith("data:"):
                kind, _, data = url.removeprefix("data:").partition(",")
            case dict() | list():
                pending += item.values() if isinstance(item, dict) else item
                continue
            case _:
                continue
        if kind.startswith("image/") and (pixels := _pixels(data)):
            yield data, min(LEAST_TOKENS + pixels // PIXELS_PER_TOKEN, MOST_TOKENS)


def _pixels(data: str) -> int:
    import imagesize

    try:
        width, height = imagesize.get(io.BytesIO(base64.b64decode(data[:_HEADER])))
    except (ValueError, struct.error):
        return 0
    return int(width * height) if width > 0 and height > 0 else 0
