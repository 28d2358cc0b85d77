"""Splits a Dockerfile into directives and instructions, by the rules of BuildKit's parser."""

from __future__ import annotations

import io
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(\S.*?)\s*", re.IGNORECASE)
_WORD = r"""(?:\\.|"(?:\\.|[^"\\])*+"|'[^']*+'|\S)++"""
_FLAG = re.compile(rf"(--{_WORD})\s*")
_HEREDOC = re.compile(r"\d*<<(-?)([^<]*)")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:(:?)([-+])([^${}]*))?\}")


@dataclass(frozen=True)
class Instruction:
    keyword: str
    flags: tuple[str, ...]
    rest: str
    """What follows the flags, on one line."""

    line: int
    source: str
    """The instruction as it is written, with the comments before it but without its heredocs."""

    heredocs: str | None = None
    """The lines of its heredocs, if it opens any."""

    @property
    def operands(self) -> list[str]:
        if self.rest.startswith("["):
            with suppress(ValueError, RecursionError):
                return [str(word) for word in json.loads(self.rest)]
        return self.rest.split()

    def flag(self, name: str) -> str | None:
        values = (flag.partition("=") for flag in self.flags)
        return next((unquoted(value) for key, _, value in values if key == f"--{name}"), None)

    def with_flags(self, flags: Iterable[str], keyword: str = "") -> Instruction:
        """Return it with other flags, on as many lines as before so that errors name its own."""
        changed = replace(self, flags=tuple(flags), keyword=keyword or self.keyword)
        if changed == self:
            return self
        written = " ".join([changed.keyword, *changed.flags, self.rest]) + "\n"
        lines = self.source.split("\n")
        # The directives of a file are among the comments before its first instruction only.
        above = next(n for n, line in enumerate(lines) if not _is_skipped(line))
        return replace(changed, source="\n" * above + written + "\n" * (len(lines) - above - 2))


def directives(text: str) -> dict[str, str]:
    """Return the values of the lines, such as `# syntax=`, that the text starts with."""
    found = {}
    for line in io.StringIO(text):
        if not (directive := _DIRECTIVE.fullmatch(line)):
            break
        found[directive[1].lower()] = directive[2]
    return found


def without_syntax_line(text: str) -> str:
    """Return the text with a plain comment in place of its `# syntax=` line."""
    found = directives(text)
    if "syntax" not in found:
        return text
    others = [f"# {name}={value}" for name, value in found.items() if name != "syntax"]
    return "\n".join([*others, "#", *text.split("\n", len(found))[len(found) :]])


def instructions(text: str) -> Iterator[Instruction]:
    escape = directives(text).get("escape", "\\")
    lines = deque(io.StringIO(f"{text}\n"))
    total = len(lines)
    while lines:
        source, parts, start = [], list[str](), 0
        while lines:
            source.append(line := lines.popleft())
            if _is_skipped(line):
                continue
            start = start or total - len(lines)
            is_continued = line.rstrip().endswith(escape)
            parts.append(line.rstrip().removesuffix(escape))
            if not is_continued:
                break
        if not (words := "".join(parts).split(None, 1)):
            continue
        rest, flags, at = "".join(words[1:]), [], 0
        while flag := _FLAG.match(rest, at):
            flags.append(flag[1])
            at = flag.end()
        step = Instruction(words[0].upper(), tuple(flags), rest[at:], start, "".join(source))
        yield replace(step, heredocs=_take_heredocs(step, lines))


def words_of(text: str) -> list[str]:
    """Split at the spaces that are not in quotes, and keep the quotes."""
    return re.findall(_WORD, text)


def unquoted(word: str) -> str:
    return re.sub(r"""["']""", "", word)


def expand(word: str, values: Mapping[str, str]) -> str:
    """Put in the values of variables. A form that is not known here keeps its `$`."""

    def value_of(found: re.Match[str]) -> str:
        plain, braced, colon, operator, other = found.groups()
        value = values.get(plain or braced)
        is_set = bool(value) if colon else value is not None
        if operator == ("+" if is_set else "-"):
            return other
        return "" if operator == "+" else value or ""

    # The innermost variables go first, as in ${IMAGE:-node:${VERSION}}.
    for _ in range(word.count("$")):
        word = _VARIABLE.sub(value_of, word)
    return unquoted(word)


def mount_options(flag: str) -> dict[str, str] | None:
    """Return the options of a `--mount` flag, or None for another flag."""
    name, _, value = flag.partition("=")
    if name != "--mount":
        return None
    pairs = (option.partition("=") for option in unquoted(value).split(","))
    return {"type": "bind"} | {key.lower().replace("src", "source"): it for key, _, it in pairs}


def _is_skipped(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("#")


def _take_heredocs(step: Instruction, lines: deque[str]) -> str | None:
    """Remove the lines of the instruction's heredocs from `lines`, and return them."""
    if step.keyword not in ("RUN", "COPY", "ADD", "ONBUILD") or "<<" not in step.rest:
        return None
    taken: list[str] = []
    words, has_one = words_of(step.rest), False
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if not (opening := _HEREDOC.fullmatch(word)):
            continue
        name, indent = unquoted(opening[2] or following).replace("\\", ""), "\t" * len(opening[1])
        ends = (n for n, line in enumerate(lines, 1) if line.lstrip(indent).rstrip("\n") == name)
        count = next(ends, 0) if name else 0
        # With a space after it and no end, << is the shell's shift operator.
        has_one = has_one or bool(count or opening[2])
        taken += [lines.popleft() for _ in range(count)]
    return "".join(taken) if has_one else None
