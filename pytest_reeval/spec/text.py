"""Putting other people's text into messages."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what a terminal would obey, and what cannot be encoded."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def shown(path: Path, here: Path | None = None) -> str:
    """A path as it is typed `here`, which by default is the working directory."""
    return printable(os.path.relpath(path, here))


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def one_line(text: str, width: int = 200) -> str:
    return clip(printable(" ".join(text[: 4 * width].split())), width)


def tail(text: str, lines: int = 20) -> str:
    """The last lines, indented, for a message."""
    every = text.rstrip().rsplit("\n", lines)
    shown = ["..."] * (len(every) > lines) + every[-lines:]
    return "\n".join(f"    {printable(clip(line.rstrip(), 300))}" for line in shown)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.4f}"


def percent(fraction: float) -> str:
    """Never 0% or 100% by rounding alone."""
    return f"{min(max(fraction, 0.01), 0.99) if 0 < fraction < 1 else fraction:.0%}"


def shorten(text: str, size: int) -> str:
    """Keep the start and the end."""
    if len(text) <= size:
        return text
    return f"{text[: size // 2]}\n[{len(text) - size:,} characters left out]\n{text[-size // 2 :]}"


def listing(title: str, items: Iterable[str], most: int = 20) -> str:
    every = list(items)
    lines = [f"    {one_line(item, 160)}" for item in every[:most]]
    lines += [f"    and {len(every) - most:,} more"] * (len(every) > most)
    return "\n".join([f"{title}:", *lines]) if every else f"{title}: none"


def repeated(names: Sequence[str]) -> str | None:
    return next((name for n, name in enumerate(names) if name in names[:n]), None)
