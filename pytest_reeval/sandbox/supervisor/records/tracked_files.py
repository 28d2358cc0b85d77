"""Decides which files a mark covers. Paths are relative to the workspace, the current folder."""

from __future__ import annotations

import os
import stat

from ..constants import CACHE_FOLDERS, DEPENDENCY_FOLDERS
from ..files import entries, is_git_entry, open_regular
from ..paths import SandboxPaths
from .store import git, records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_TOP = b"top/"


class TrackedFiles:
    """The files that are not ignored, by the ignore rules as they were at the first mark."""

    def __init__(self, sandbox: SandboxPaths, saved: dict[str, Any]) -> None:
        self._sandbox = sandbox
        self._copies = os.fsencode(os.path.join(sandbox.private, "rules", ""))
        self.rules: dict[bytes, bytes] = saved.get("rules", {})
        self.is_ignored: dict[bytes, bool] = saved.get("is_ignored", {})
        self.in_index: list[bytes] = saved.get("in_index", [])
        """The ignored files that the workspace's own repository tracked at the first mark."""

        self.dependencies: set[bytes] | None = saved.get("dependencies")
        """The dependency folders that existed at the first mark, or None before that mark."""
        self.ignored_names: list[bytes] = saved.get("ignored_names", [])
        self.empty_folders: list[bytes] = saved.get("empty_folders", [])
        self._left_out: list[bytes] = []
        self._submodules: dict[bytes, bytes] = {}

    def save(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def files(self, submodules: list[bytes]) -> dict[bytes, os.stat_result]:
        """Return the status of each file that a mark covers."""
        self._submodules = {path + b"/": b"%d/" % n for n, path in enumerate(submodules)}
        files, dependencies = self._walk()
        if self.dependencies is None:
            while self._adopt_rules(files):
                files, dependencies = self._walk()
            self.dependencies = dependencies
            self.in_index = self._ignored_but_in_index()
        for path in self.in_index:
            folder = os.path.abspath(os.path.dirname(path))
            if os.path.realpath(folder) == folder:
                _add_file(files, path)
        return files

    def left_out(self) -> list[bytes]:
        """Return the paths that `files` skipped. A folder's path ends with a slash."""
        return self._left_out

    def _walk(self) -> tuple[dict[bytes, os.stat_result], set[bytes]]:
        """Return the files that are not ignored, and the dependency folders that were entered.

        The walk takes one level at a time, so that git is asked about all of its new paths at once.
        """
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
                    if is_git_entry(entry) or (is_folder and entry.name in CACHE_FOLDERS):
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
                    _add_file(files, path)
        return files, dependencies

    def _not_ignored(self, paths: list[bytes]) -> list[bytes]:
        if not self.rules:
            return paths
        if new := [path for path in paths if path not in self.is_ignored]:
            # A submodule is entered even if it lies in a folder that is ignored.
            entered = {folder for path in self._submodules for folder in _folders_of(path)}
            places = {path: self._place(path) for path in new if path not in entered}
            ignored = self._ask_git([*places.values()]) if places else set()
            self.is_ignored.update(dict.fromkeys(new, False))
            self.is_ignored.update((path, _as_asked(at) in ignored) for path, at in places.items())
        self._left_out += (path for path in paths if self.is_ignored[path])
        return [path for path in paths if not self.is_ignored[path]]

    def _place(self, path: bytes) -> bytes:
        """Return where a path is among the copies, in which each submodule stands apart."""
        for folder in _folders_of(path) if self._submodules else ():
            if folder in self._submodules:
                return self._submodules[folder] + path[len(folder) :]
        return _TOP + path

    def _ask_git(self, paths: list[bytes]) -> set[bytes]:
        """Return those of `paths` that git ignores, in the form of `_as_asked`."""
        # Git looks at the disk to tell a folder from a file, which rules such as "build/" need.
        folders = [self._copies + path for path in paths if path.endswith(b"/")]
        made = [folder for folder in folders if not os.path.lexists(folder[:-1])]
        for folder in made:
            os.makedirs(folder)
        question = (_as_asked(path) + b"\0" for path in paths)
        command = ("check-ignore", "--no-index", "--stdin", "-z")
        ignored = git(self._sandbox, *self._in_copies(b""), *command, stdin=question, check=False)
        for folder in made:
            os.removedirs(folder)
        return set(records(ignored))

    def _adopt_rules(self, files: dict[bytes, os.stat_result]) -> bool:
        """Copy the .gitignore files, and return whether they differ from the earlier copies."""
        rules = {}
        for path in {*self.rules, *(p for p in files if (b"/" + p).endswith(b"/.gitignore"))}:
            if file := open_regular(path, os.O_NOFOLLOW):
                with file:
                    rules[path] = file.read()
        if rules == self.rules:
            return False
        for path in {*self.rules, *rules}:
            # The workspace's own repository lists a submodule's files as if they were its own.
            for place in {_TOP + path, self._place(path)}:
                os.makedirs(os.path.dirname(self._copies + place), exist_ok=True)
                with open(self._copies + place, "wb") as copy:
                    copy.write(rules.get(path, b""))
        self.rules = rules
        self.is_ignored = {}
        self.ignored_names = sorted({name for each in rules.items() for name in _names(*each)})
        return True

    def _ignored_but_in_index(self) -> list[bytes]:
        index = os.path.abspath(".git/index")
        if not (self.rules and os.path.isfile(index)):
            return []
        command = (*self._in_copies(_TOP), "ls-files", "-z", "-c", "-i", "--exclude-standard")
        return records(git(self._sandbox, *command, check=False, GIT_INDEX_FILE=index))

    def _in_copies(self, folder: bytes) -> tuple[str | bytes, ...]:
        """Return the options that make git read the copies of the .gitignore files."""
        return "-C", self._copies + folder, "--work-tree=."


def _folders_of(path: bytes) -> Iterator[bytes]:
    """Yield each start of a path that ends with a slash, the longest first."""
    while path := path.rpartition(b"/")[0]:
        yield path + b"/"


def _names(path: bytes, rules: bytes) -> Iterator[bytes]:
    """Yield the last part that is more than stars of each rule in the .gitignore at `path`."""
    for line in rules.replace(b"\xef\xbb\xbf", b"").replace(b"\0", b"\n").splitlines():
        if line.strip() and not line.startswith((b"#", b"!")):
            parts = [*path.split(b"/")[:-1], *line.rstrip().replace(b"\\", b"").split(b"/")]
            yield from [part for part in parts if part.strip(b"*")][-1:]


def _as_asked(path: bytes) -> bytes:
    """Add a leading dot, so that git does not read a name with a leading colon as a pattern."""
    return b"./" + path.rstrip(b"/")


def _add_file(files: dict[bytes, os.stat_result], path: bytes) -> None:
    try:
        found = os.lstat(path)
    except OSError:
        return
    if stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
        files[path] = found
