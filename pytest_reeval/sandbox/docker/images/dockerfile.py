"""Reads a user's Dockerfile for the images that it starts from and the files it may copy."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.docker.images.context import BuildContext

# Run records would rebuild the image on every run, and the .env files hold real keys.
_ALWAYS_IGNORED = ("**/.reeval", ".env", ".env.local")


@dataclass(frozen=True)
class Dockerfile:
    text: str
    context: BuildContext

    @classmethod
    def read(cls, path: Path) -> Dockerfile:
        try:
            text = path.read_text(encoding="utf-8-sig")
            ignored = _ignore_patterns(path)
        except UnicodeDecodeError:
            message = f"{path} or its .dockerignore is not UTF-8 text. Save it as UTF-8."
            raise ReevalError(Code.IMAGE_CONFIG, message) from None
        patterns = [*_what_is_not_copied(text, path.parent), *_ALWAYS_IGNORED, *ignored]
        return cls(text, BuildContext.of(path.parent, patterns))

    def bases(self) -> list[str]:
        """Return the images in its FROM lines, except those whose names have a variable."""
        stages, images = {"scratch"}, []
        for step in _instructions(self.text):
            if step.keyword == "FROM" and step.operands:
                name, *alias = step.operands
                if name.lower() not in stages and "$" not in name:
                    images.append(name)
                stages.update(word.lower() for word in alias[1:])
        return images

    def with_each_stage_starting(self, lines: str) -> str:
        return "".join(
            step.source + lines if step.keyword == "FROM" else step.source
            for step in _instructions(self.text)
        )


@dataclass(frozen=True)
class _Instruction:
    keyword: str
    operands: list[str]
    source: str
    """The instruction as it is written, with the comments before it."""


def _instructions(text: str) -> Iterator[_Instruction]:
    source = joined = ""
    # The last line ends an instruction that the text leaves open with a backslash.
    for line in [*io.StringIO(f"{text}\n"), ""]:
        source += line
        if line.isspace() or line.lstrip().startswith("#"):
            continue
        joined += line.rstrip().removesuffix("\\")
        if joined.strip() and not line.rstrip().endswith("\\"):
            keyword, *words = joined.split()
            yield _Instruction(keyword.upper(), [w for w in words if w[:2] != "--"], source)
            source = joined = ""


def _what_is_not_copied(text: str, folder: Path) -> list[str]:
    """Return ignore patterns for what is never copied, so that editing it rebuilds nothing."""
    patterns = ["*"]
    for step in _instructions(text):
        if step.keyword not in ("COPY", "ADD") or re.search(r"(?m)^[^#]*--from=", step.source):
            continue
        for source in (Path(word.lstrip("/")) for word in step.operands[:-1]):
            is_plain = source.parts and not re.search(r"""[$"'\\]""", str(source))
            if not is_plain or (folder / source).resolve() != folder.resolve() / source:
                return []
            patterns.append(f"!{source.parts[0]}")
    return patterns


def _ignore_patterns(dockerfile: Path) -> list[str]:
    for name in (f"{dockerfile.name}.dockerignore", ".dockerignore"):
        if (path := dockerfile.with_name(name)).is_file():
            lines = path.read_text(encoding="utf-8-sig").splitlines()
            return [line.strip() for line in lines if not line.startswith("#")]
    return []
