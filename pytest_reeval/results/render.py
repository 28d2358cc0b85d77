"""Laying a summary out, for a terminal and as Markdown."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby

from pytest_reeval.results.record import Run
from pytest_reeval.results.summary import (
    Remark,
    Section,
    Tone,
    closing_remarks,
    sections,
    totals,
)
from pytest_reeval.spec.text import plural, printable

Line = tuple[str, Tone]

MOST_IN_FULL = 20
"""Past this many evals, a terminal gets one line for each that needs no attention."""


def for_terminal(run: Run, width: int, *, in_full: bool = False) -> Iterator[Line]:
    every = list(sections(run))
    brief = len(every) > MOST_IN_FULL and not in_full
    if brief:
        # What needs attention goes last, where it stays on the screen.
        quiet = [section for section in every if section.tone in ("good", "plain")]
        yield from _in_brief(quiet, width)
        every = [section for section in every if section.tone not in ("good", "plain")]
        if quiet:
            yield "", "plain"
    for section in every:
        yield from _in_full(section, width)
        yield "", "plain"
    for remark in (*closing_remarks(run), Remark(totals(run))):
        yield from _wrapped(remark, "", width)


def _in_brief(quiet: Sequence[Section], width: int) -> Iterator[Line]:
    for file, of_file in groupby(quiet, lambda section: section.id.partition("::")[0]):
        plain = []
        for section in of_file:
            if lifts := [remark for remark in section.remarks if remark.tone != "plain"]:
                yield from _heading(_title(section), section.word, section.tone, width)
                for remark in lifts:
                    flags = [detail for detail in remark.details if detail.tone != "plain"]
                    yield from _wrapped(Remark(remark.text, remark.tone, flags), "  ", width)
            else:
                plain.append(section)
        for word in dict.fromkeys(section.word for section in plain):
            alike = [section for section in plain if section.word == word]
            yield from _heading(
                f"{file} ({plural(len(alike), 'eval')})", word, alike[0].tone, width
            )


def _in_full(section: Section, width: int) -> Iterator[Line]:
    yield from _heading(_title(section), section.word, section.tone, width)
    sizes = [max(map(len, column)) for column in zip(*section.rows, strict=True)]
    for name, *numbers, extras in section.rows:
        columns = [
            text.rjust(size) for text, size in zip(numbers, sizes[1:-1], strict=True) if size
        ]
        row = "  ".join(["", printable(name).ljust(sizes[0]), *columns]).rstrip()
        if extras and len(row) + len(extras) + 2 > width:
            yield row, "plain"
            yield f"    {extras}", "plain"
        else:
            yield f"{row}  {extras}".rstrip(), "plain"
    for remark in section.remarks:
        yield from _wrapped(remark, "  ", width)


def _title(section: Section) -> str:
    return section.id + f" ({section.cases} cases)" * (section.cases > 1)


def _heading(title: str, word: str, tone: Tone, width: int) -> Iterator[Line]:
    *lines, last = textwrap.wrap(printable(title), width - len(word) - 2, subsequent_indent="    ")
    yield from ((line, tone) for line in lines)
    yield f"{last.ljust(width - len(word) - 1)} {word}", tone


def _wrapped(remark: Remark, indent: str, width: int) -> Iterator[Line]:
    for line in textwrap.wrap(
        printable(remark.text),
        width,
        initial_indent=indent,
        subsequent_indent=f"{indent}    ",
        break_on_hyphens=False,
    ):
        yield line, remark.tone
    for detail in remark.details:
        yield from _wrapped(detail, f"{indent}  ", width)


def as_markdown(run: Run) -> str:
    lines = [f"# Run {escaped(run.run_id)}", "", escaped(totals(run)), ""]
    lines += _bullets(list(closing_remarks(run)))
    for section in sections(run):
        lines += [f"## {escaped(_title(section))}: {section.word}", ""]
        if section.rows:
            lines += ["| Cell | Passed | Rate | Cost | |", "|---|--:|--:|--:|---|"]
            lines += [f"| {' | '.join(map(escaped, row))} |" for row in section.rows] + [""]
        lines += _bullets(section.remarks)
    return "\n".join(lines)


def _bullets(remarks: Sequence[Remark]) -> list[str]:
    lines = []
    for remark in remarks:
        lines.append(f"- {escaped(remark.text)}")
        lines += [f"  - {escaped(detail.text)}" for detail in remark.details]
    return [*lines, ""] if lines else []


def escaped(text: str) -> str:
    """An underscore inside a word is no markup, and test names are full of them."""
    return re.sub(r"[\\`*\[\]<|~&]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(printable(text).split()))
