"""Fits screenshots within every provider's limits, while keeping their text readable.

A provider refuses a very large image, and scales down one that is merely large. A long page is
therefore cut into parts, and nothing is scaled down unless there are too many parts or bytes.
"""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.judge.prompt import Images

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_SIDE_PIXELS = 2000
"""Anthropic refuses a longer side once a request has more than 20 images."""

MAX_IMAGES = 100
MAX_BYTES = 3_700_000
"""The limit for one image. In base64, this is Anthropic's limit of 5 MB."""

MAX_TOTAL_BYTES = 13_000_000
"""The limit for all images. In base64 and with the text, this is within Gemini's 20 MB."""

PART_HEIGHT_PIXELS = 1500
OVERLAP_PIXELS = 60
"""Neighbouring parts overlap by this much, so that each line of text is whole in one of them."""

MAX_UNCUT_WIDTH_PIXELS = 2600
"""A page up to this wide is scaled down a little, which is easier to follow than columns."""

MAX_PER_SHEET = 4
SCALES = (1, 0.75, 0.5)
"""The scales to try. Text is unreadable at a smaller one, or with more images on a sheet."""


def fit_images(images: Images, most: int = MAX_IMAGES) -> Images:
    """Return at most `most` PNG files, each named for what it shows. Raise `LIMIT_EXCEEDED` if the
    screenshots cannot be made to fit."""
    parts = dict(part for name, png in images.items() for part in _parts(name, png))
    if len(parts) > most * MAX_PER_SHEET:
        raise _too_many(f"{len(parts):,} images, once the long ones are cut into parts")
    if len(parts) > most:
        parts = dict(_sheets(parts, math.ceil(len(parts) / most)))
    fitted = dict(parts)
    for scale in SCALES:
        # Reduce the largest images first, and leave the rest as they are if that is enough.
        for name in sorted(parts, key=lambda name: -len(fitted[name])):
            if not _are_small_enough(fitted):
                fitted[name] = min(fitted[name], _reduced(name, parts[name], scale), key=len)
    if not _are_small_enough(fitted):
        raise _too_many(f"over {MAX_TOTAL_BYTES:,} bytes of images, even at half their size")
    return fitted


def _are_small_enough(images: Images) -> bool:
    sizes = [len(png) for png in images.values()]
    return sum(sizes) <= MAX_TOTAL_BYTES and max(sizes, default=0) <= MAX_BYTES


def _parts(name: str, png: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield a screenshot as it is if it is small enough, or else an overview and its parts."""
    import imagesize

    try:
        width, height = imagesize.get(io.BytesIO(png))
    except (ValueError, struct.error):
        raise _unreadable(name) from None
    if max(width, height) <= MAX_SIDE_PIXELS:
        yield name, png
        return
    image = _decoded(name, png)
    scale = MAX_SIDE_PIXELS / width if MAX_SIDE_PIXELS < width <= MAX_UNCUT_WIDTH_PIXELS else 1
    whole = _encoded(_scaled(image, MAX_SIDE_PIXELS / max(width, height)))
    if width <= MAX_UNCUT_WIDTH_PIXELS and height * scale <= MAX_SIDE_PIXELS:
        yield name, whole
        return
    yield f"{name} (all of its {width} by {height} pixels, scaled down; its parts follow)", whole
    for top, bottom in _spans(height, int(PART_HEIGHT_PIXELS / scale)):
        for left, right in _spans(width, round(MAX_SIDE_PIXELS / scale)):
            across = f", {left} to {right} from the left" if right - left < width else ""
            part = _scaled(image.crop((left, top, right, bottom)), scale)
            yield f"{name} (pixels {top} to {bottom} from the top{across})", _encoded(part)


def _spans(length: int, longest: int) -> list[tuple[int, int]]:
    """Cut a length into overlapping spans of equal size, so that the last is not a sliver."""
    count = max(1, math.ceil((length - OVERLAP_PIXELS) / (longest - OVERLAP_PIXELS)))
    starts = [n * (length - OVERLAP_PIXELS) // count for n in range(count + 1)]
    return [(starts[n], starts[n + 1] + OVERLAP_PIXELS) for n in range(count)]


def _sheets(images: Images, each: int) -> Iterator[tuple[str, bytes]]:
    """Paste the images onto sheets of `each`, in two columns if a sheet has more than two."""
    from PIL import Image

    names, columns, gap = list(images), 1 if each == 2 else 2, 16
    for group in (names[at : at + each] for at in range(0, len(names), each)):
        cells = [_decoded(name, images[name]) for name in group]
        width, height = (max(cell.size[side] for cell in cells) + gap for side in (0, 1))
        size = width * columns - gap, height * math.ceil(len(cells) / columns) - gap
        sheet = Image.new("RGB", size, "gray")
        for n, cell in enumerate(cells):
            sheet.paste(cell, (n % columns * width, n // columns * height))
        name = f"{'; '.join(group)} (on one gray sheet, in reading order)"
        yield name, _encoded(_scaled(sheet, MAX_SIDE_PIXELS / max(size)))


def _reduced(name: str, png: bytes, scale: float) -> bytes:
    """Scale an image and reduce it to 256 colors, so that a pixel takes one byte at most."""
    from PIL.Image import Quantize

    return _encoded(_scaled(_decoded(name, png), scale).quantize(method=Quantize.FASTOCTREE))


def _scaled(image: Image, scale: float) -> Image:
    if scale >= 1:
        return image
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), reducing_gap=2)


def _decoded(name: str, png: bytes) -> Image:
    # `Image.open` would refuse the largest screenshot that `c.capture()` takes.
    from PIL.PngImagePlugin import PngImageFile

    try:
        image = PngImageFile(io.BytesIO(png))
        image.load()
    except (OSError, SyntaxError, ValueError):
        raise _unreadable(name) from None
    return image if image.mode == "RGB" else image.convert("RGB")


def _encoded(image: Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _unreadable(name: str) -> ReevalError:
    return ReevalError(Code.JUDGE_FAILED, f'the screenshot "{name}" is not a whole PNG file')


def _too_many(problem: str) -> ReevalError:
    message = f"the screenshots come to {problem}, which is more than the model can read."
    return ReevalError(Code.LIMIT_EXCEEDED, f"{message} Name fewer of them in artifacts.")
