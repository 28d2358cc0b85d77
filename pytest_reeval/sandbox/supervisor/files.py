"""Functions that read and write files, with the agent's rights and no more."""

from __future__ import annotations

import errno
import marshal
import os
import stat

from .children import CannotStart
from .constants import CACHE_FOLDERS, DEPENDENCY_FOLDERS, FOUND
from .paths import SandboxPaths, unlock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO, BinaryIO


def read(place: SandboxPaths, stdin: BinaryIO, out: BinaryIO, path: str) -> None:
    place.act_as_agent()
    if file := open_regular(path):
        out.write(FOUND)
        out.writelines(chunks(file))


def write(place: SandboxPaths, stdin: BinaryIO, out: BinaryIO, follow: str = "none") -> None:
    """Write the files that stdin holds."""
    place.act_as_agent()
    files: dict[str, bytes] = marshal.load(stdin)
    with _Writer(place, follow) as writer:
        for path, data in files.items():
            with writer.create(path, None) as file:
                file.write(data)


def unpack(
    place: SandboxPaths, stdin: BinaryIO, out: BinaryIO, into: str, follow: str = "none"
) -> None:
    """Unpack the tar on stdin. What is neither file, folder nor link is left out."""
    import tarfile

    place.act_as_agent()
    with tarfile.open(None, "r|*", stdin) as tar, _Writer(place, follow) as writer:
        writer.folder(into)
        for member in tar:
            path = _below(into, member.name)
            if member.isdir():
                writer.folder(path)
                os.chmod(path, member.mode & 0o777 | 0o700)
            elif member.issym():
                os.symlink(member.linkname, writer.vacate(path))
            elif member.islnk():
                os.link(_below(into, member.linkname), writer.vacate(path))
            elif member.isfile() and (source := tar.extractfile(member)):
                with writer.create(path, member.mode & 0o777) as file:
                    file.writelines(chunks(source))
                os.utime(path, (member.mtime, member.mtime))


def list_files(place: SandboxPaths, stdin: BinaryIO, out: BinaryIO, limit: int) -> None:
    """Name the workspace's files, the shallowest first."""
    place.act_as_agent()
    os.chdir(place.workspace)
    skipped = CACHE_FOLDERS | DEPENDENCY_FOLDERS
    folders = [b""]
    paths: list[bytes] = []
    for folder in folders:
        for entry in sorted(entries(folder), key=lambda entry: entry.name):
            if is_gits(entry):
                continue
            if not entry.is_dir(follow_symlinks=False):
                paths.append(folder + entry.name)
            elif entry.name not in skipped:
                folders.append(folder + entry.name + b"/")
        if len(paths) >= limit:
            break
    out.writelines(path + b"\0" for path in paths[:limit])


def entries(folder: bytes) -> list[os.DirEntry[bytes]]:
    """What a folder holds. Nothing, if it has gone or cannot be read."""
    try:
        return list(os.scandir(folder or b"."))
    except OSError:
        return []


def is_gits(entry: os.DirEntry[bytes]) -> bool:
    return entry.name.lower() == b".git"


def open_regular(path: str | bytes, flags: int = 0) -> BinaryIO | None:
    """Open a plain file for reading. A FIFO or a device could block, or never end."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | flags)
    except OSError:
        return None
    if stat.S_ISREG(os.fstat(fd).st_mode):
        return open(fd, "rb", buffering=0)
    os.close(fd)
    return None


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(1 << 18):
        yield chunk


def _below(folder: str, name: str) -> str:
    if ".." in name.split("/"):
        raise CannotStart(f"{name} in the archive leads out of its folder")
    return os.path.normpath(f"{folder}/{name}")


class _Writer:
    """Puts things at exactly the path asked for, whatever the agent has put in the way."""

    def __init__(self, place: SandboxPaths, follow: str = "none") -> None:
        """`follow` says which symlinks are written through: "none", "folders" or "all"."""
        self._follow = follow
        self._root = os.path.join(place.root, "")
        self._fixed = (place.workspace, place.home, place.tmp)
        self._ready = {"/"}

    def __enter__(self) -> _Writer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EIO):
            raise CannotStart(f"cannot write {error.filename}: {error.strerror}")

    def folder(self, path: str) -> None:
        missing = []
        while path not in self._ready:
            missing.append(path)
            path = os.path.dirname(path)
        for path in reversed(missing):
            mode = self._replaceable(path)
            if stat.S_ISLNK(mode) and self._follow != "none":
                self._keep_linked_folder(path)
            elif mode:
                (unlock if stat.S_ISDIR(mode) else os.unlink)(path)
            if not os.path.isdir(path):
                os.mkdir(path)
            self._ready.add(path)

    def vacate(self, path: str) -> str:
        self.folder(os.path.dirname(path))
        mode = self._replaceable(path)
        if stat.S_ISDIR(mode):
            if any(f"{folder}/".startswith(f"{path}/") for folder in self._fixed):
                raise CannotStart(f"cannot write {path}: it is one of the sandbox's own folders")
            remove_folder(path)
            self._ready = {"/"}
        elif mode:
            os.unlink(path)
        return path

    def create(self, path: str, mode: int | None) -> BinaryIO:
        """Open a new file. Without a `mode`, one that replaces a script stays executable."""
        if self._follow == "all" and self._is_inside(target := os.path.realpath(path)):
            path = target
        if mode is None:
            self.folder(os.path.dirname(path))
            old = self._replaceable(path)
            mode = 0o755 if stat.S_ISREG(old) and old & stat.S_IXUSR else 0o644
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
        return open(os.open(self.vacate(path), flags, mode), "wb")

    def _keep_linked_folder(self, link: str) -> None:
        """Make the link a folder that can be written to, with all that it shows now."""
        target = os.path.realpath(link)
        if self._is_inside(target) and (os.path.isdir(target) or not os.path.lexists(target)):
            os.makedirs(target, exist_ok=True)
            return
        # What is outside may be read-only or, in a fake sandbox, the user's own folder.
        os.unlink(link)
        os.mkdir(link)
        for name in os.listdir(target) if os.path.isdir(target) else ():
            os.symlink(f"{target}/{name}", f"{link}/{name}")

    def _is_inside(self, real: str) -> bool:
        return any(f"{real}/".startswith(f"{os.path.realpath(top)}/") for top in self._fixed)

    def _replaceable(self, path: str) -> int:
        """The mode of what is at `path`, if it is the agent's and in the sandbox. Otherwise 0."""
        try:
            found = os.lstat(path)
        except FileNotFoundError:
            return 0
        return found.st_mode if path.startswith(self._root) and found.st_uid == os.geteuid() else 0


def remove_folder(top: str) -> None:
    folders = [top]
    for folder in folders:
        unlock(folder)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)
            else:
                os.unlink(entry)
    for folder in reversed(folders):
        os.rmdir(folder)
