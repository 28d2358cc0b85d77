"""Programs that are installed on the host, and how little of the host each one needs."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from pytest_reeval.spec.backend import ImageLayer


@dataclass(frozen=True, kw_only=True)
class ProgramLayer(ImageLayer):
    """A layer that installs one command, so that the host's own copy can stand in for it."""

    program: str
    package: str
    version: str


@dataclass(frozen=True)
class Installation:
    program: Path
    """With every link followed."""

    base: Path
    """The parts work wherever they are put, if they keep their paths below this folder."""

    parts: tuple[Path, ...]


def find(name: str, path: str | None) -> Installation | None:
    """Never a whole prefix, which may be ~/.local or the home itself."""
    if not (found := shutil.which(name, path=path)):
        return None
    program = Path(os.path.realpath(found))
    if "node_modules" in program.parts:
        modules = Path(*program.parts[: program.parts.index("node_modules") + 1])
        # A global package holds its own dependencies. Anywhere else, they lie beside it.
        is_global = modules.parent.name == "lib"
        first, *rest = program.relative_to(modules).parts
        package = modules / first / rest[0] if first.startswith("@") else modules / first
        return Installation(program, modules.parent, (package if is_global else modules,))
    prefix = program.parent.parent
    if name == "node" and any(prefix.glob("lib/libnode.so*")):
        return Installation(program, prefix, (program, prefix / "lib"))
    return Installation(program, program.parent, (program,))
