"""Which of the workspace's files a mark covers. Paths are relative to it, the current folder."""

from __future__ import annotations

import os
import stat

from .constants import CACHE_FOLDERS, DEPENDENCY_FOLDERS
from .files import entries, is_gits, open_regular
from .paths import SandboxPaths
from .store import git, records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


class TrackedFiles:
    """The ignore rules as they were at the first mark, and what follows from them."""

    def __init__(self, place: SandboxPaths, saved: dict[str, Any]) -> None:
        self._place = place
        self._copies = os.fsencode(os.path.join(place.private, "rules", ""))
        self.rules: dict[bytes, bytes] = saved.get("rules", {})
        self.is_ignored: dict[bytes, bool] = saved.get("is_ignored", {})
        self.tracked: list[bytes] = saved.get("tracked", [])
        self.dependencies: set[bytes] | None = saved.get("dependencies")
        """The dependency folders that were there at the first mark, or None before it."""
        self.ignored_names: list[bytes] = saved.get("ignored_names", [])
        self.empty_folders: list[bytes] = saved.get("empty_folders", [])
        self._left_out: list[bytes] = []

    def save(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def files(self) -> dict[bytes, os.stat_result]:
        files, dependencies = self._walk()
        if self.dependencies is None:
            while self._adopt_rules(files):
                files, dependencies = self._walk()
            self.dependencies = dependencies
            self.tracked = self._tracked_though_ignored()
        for path in self.tracked:
            folder = os.path.abspath(os.path.dirname(path))
            if os.path.realpath(folder) == folder:
                _note(files, path)
        return files

    def left_out(self) -> list[bytes]:
        """All that `files` passed over. A folder's path ends with a slash."""
        return self._left_out

    def _walk(self) -> tuple[dict[bytes, os.stat_result], set[bytes]]:
        """Go down a level at a time, so that git is asked about all of its new paths at once."""
        files: dict[bytes, os.stat_result] = {}
        dependencies = set()
        self._left_out, self.empty_folders = [], []
        folders = [b""]
        while folders:
            level = []
            for folder in folders:
                if not (inside := entries(folder)) and folder:
                    self.empty_folders.append(folder)
                for entry in inside:
                    is_folder = entry.is_dir(follow_symlinks=False)
                    path = folder + entry.name + b"/" * is_folder
                    if is_gits(entry) or (is_folder and entry.name in CACHE_FOLDERS):
                        self._left_out.append(path)
                        continue
                    if is_folder and entry.name in DEPENDENCY_FOLDERS:
                        if self.dependencies is not None and path not in self.dependencies:
                            self._left_out.append(path)
                            continue
                        dependencies.add(path)
                    level.append(path)
            folders = []
            for path in self._not_ignored(level):
                if path.endswith(b"/"):
                    folders.append(path)
                else:
                    _note(files, path)
        return files, dependencies

    def _not_ignored(self, paths: list[bytes]) -> list[bytes]:
        if not self.rules:
            return paths
        if new := [path for path in paths if path not in self.is_ignored]:
            ignored = self._ask_git(new)
            self.is_ignored.update((path, _as_asked(path) in ignored) for path in new)
        self._left_out += (path for path in paths if self.is_ignored[path])
        return [path for path in paths if not self.is_ignored[path]]

    def _ask_git(self, paths: list[bytes]) -> set[bytes]:
        # Git looks at the disk to tell a folder from a file, which rules such as "build/" need.
        folders = [self._copies + path for path in paths if path.endswith(b"/")]
        made = [folder for folder in folders if not os.path.lexists(folder[:-1])]
        for folder in made:
            os.makedirs(folder)
        question = (_as_asked(path) + b"\0" for path in paths)
        command = ("check-ignore", "--no-index", "--stdin", "-z")
        ignored = git(self._place, *self._in_copies(), *command, stdin=question, check=False)
        for folder in made:
            os.removedirs(folder)
        return set(records(ignored))

    def _adopt_rules(self, files: dict[bytes, os.stat_result]) -> bool:
        """Copy the .gitignore files. False if they are the ones that are known already."""
        rules = {}
        for path in {*self.rules, *(p for p in files if (b"/" + p).endswith(b"/.gitignore"))}:
            if file := open_regular(path, os.O_NOFOLLOW):
                with file:
                    rules[path] = file.read()
        if rules == self.rules:
            return False
        for path in {*self.rules, *rules}:
            os.makedirs(os.path.dirname(self._copies + path), exist_ok=True)
            with open(self._copies + path, "wb") as copy:
                copy.write(rules.get(path, b""))
        self.rules = rules
        self.is_ignored = {}
        self.ignored_names = sorted({name for each in rules.items() for name in _names(*each)})
        return True

    def _tracked_though_ignored(self) -> list[bytes]:
        index = os.path.abspath(".git/index")
        if not (self.rules and os.path.isfile(index)):
            return []
        command = (*self._in_copies(), "ls-files", "-z", "-c", "-i", "--exclude-standard")
        return records(git(self._place, *command, check=False, GIT_INDEX_FILE=index))

    def _in_copies(self) -> tuple[str | bytes, ...]:
        return "-C", self._copies, "--work-tree=."


def _names(path: bytes, rules: bytes) -> Iterator[bytes]:
    """Of each rule in the .gitignore at `path`, the last part that is more than stars."""
    for line in rules.replace(b"\xef\xbb\xbf", b"").replace(b"\0", b"\n").splitlines():
        if line.strip() and not line.startswith((b"#", b"!")):
            parts = [*path.split(b"/")[:-1], *line.rstrip().replace(b"\\", b"").split(b"/")]
            yield from [part for part in parts if part.strip(b"*")][-1:]


def _as_asked(path: bytes) -> bytes:
    """The dot keeps git from reading a name that starts with a colon as a pattern."""
    return b"./" + path.rstrip(b"/")


def _note(files: dict[bytes, os.stat_result], path: bytes) -> None:
    try:
        found = os.lstat(path)
    except OSError:
        return
    if stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
        files[path] = found
