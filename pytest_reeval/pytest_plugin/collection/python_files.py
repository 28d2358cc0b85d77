"""Keeping the text of the project's Python files as this run imported them.

Asserts are rewritten, and fingerprints are made, long after the import. Both read the text from
here, so that a file which is saved in the meantime changes nothing.
"""

from __future__ import annotations

import linecache
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType

import pytest

_key: pytest.StashKey[PythonFiles] = pytest.StashKey()

_NOT_THE_PROJECT = os.path.dirname(os.__file__) + os.sep, str(Path(__file__).parents[2]) + os.sep


class PythonFiles:
    def __init__(self, config: pytest.Config) -> None:
        self.contents: dict[str, bytes] = {}
        self.saved_during_start: set[str] = set()
        """The files that were saved after pytest started, and so perhaps after their import."""

        self._started = time.time()
        self._seen_modules: set[str] = set()
        self._pinned: set[str] = set()
        config.add_cleanup(self._unpin)

    @classmethod
    def of(cls, config: pytest.Config) -> PythonFiles:
        if _key not in config.stash:
            config.stash[_key] = cls(config)
        return config.stash[_key]

    def read(self, path: str | Path) -> bytes:
        """Return what the file held when it was first read."""
        name = os.fspath(path)
        if name not in self.contents:
            with open(name, "rb") as file:
                self.contents[name] = file.read()
                if os.fstat(file.fileno()).st_mtime > self._started:
                    self.saved_during_start.add(name)
        return self.contents[name]

    def remember(self, path: str | Path) -> None:
        with suppress(OSError):
            self.read(path)

    def remember_imported(self) -> None:
        """Read the project's modules that have been imported since the last call."""
        new = sys.modules.keys() - self._seen_modules
        self._seen_modules |= new
        for file in filter(is_project_file, module_files(new)):
            self.remember(file)

    def pin(self, paths: Iterable[str]) -> None:
        """Have tracebacks and `inspect` show these files as they were read."""
        for name in self.contents.keys() & set(paths) - self._pinned:
            self._pinned.add(name)
            text = decode_source(self.contents[name])
            lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
            # An entry without a time is never checked against the disk.
            linecache.cache[name] = len(text), None, lines, name

    def _unpin(self) -> None:
        for name in self._pinned:
            linecache.cache.pop(name, None)

    @contextmanager
    def serving_imports(self) -> Iterator[None]:
        """Have a module that is imported in mid-run loaded from the text that was fingerprinted."""
        finder = _ChangedFileFinder(self.contents)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        try:
            yield
        finally:
            with suppress(ValueError):
                sys.meta_path.remove(finder)


def module_files(names: Iterable[str]) -> Iterator[str]:
    """Yield the source files of these modules, without making a lazy module load."""
    for name in names:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py"):
            yield file


def is_project_file(file: str) -> bool:
    is_library = file.startswith(_NOT_THE_PROJECT) or "-packages" + os.sep in file
    return file.endswith(".py") and not is_library


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


class _ChangedFileFinder:
    """An import finder for just those files that have changed since they were read."""

    def __init__(self, contents: dict[str, bytes]) -> None:
        self._contents = contents
        paths = map(Path, contents)
        self._names = {path.parent.name if path.stem == "__init__" else path.stem for path in paths}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.rpartition(".")[2] in self._names else None
        if not spec or not spec.origin or spec.origin not in self._contents:
            return None
        if (content := self._contents[spec.origin]) == Path(spec.origin).read_bytes():
            return None
        spec.loader = _ContentLoader(name, spec.origin, content)
        return spec


class _ContentLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, content: bytes) -> None:
        super().__init__(name, path)
        self._content = content

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self._content, self.path, "exec", dont_inherit=True)
