"""The files of the host that go into a build."""

from __future__ import annotations

import hashlib
import io
import posixpath
import stat
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from docker.utils.build import PatternMatcher

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.evals import about_evals, could_be_eval
from pytest_reeval.sandbox.known_secrets import KnownSecrets

MAX_FILES = 500_000
MAX_BYTES = 4 * 1024**3


@dataclass(frozen=True)
class _ContextFile:
    path: Path

    def read(self) -> bytes:
        return self.path.read_bytes() if self.path.is_file() else b""


@dataclass(frozen=True)
class BuildContext:
    folder: Path
    names: Sequence[str]

    masked: Mapping[str, bytes] = field(default_factory=dict)
    """The contents that replace those of each file that holds a secret."""

    @classmethod
    def of(cls, folder: Path, ignored: Iterable[str] = ()) -> BuildContext:
        """List the files in `folder`, except those that match the .dockerignore patterns."""
        names, size = [], 0
        for name in PatternMatcher(list(ignored)).walk(str(folder)):
            status = (folder / name).lstat()
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                names.append(name)
                size += status.st_size
            if len(names) > MAX_FILES or size > MAX_BYTES:
                raise ReevalError(
                    Code.IMAGE_CONFIG,
                    f"{folder} is too large to build from: the limits are {MAX_FILES:,} files and "
                    f"{MAX_BYTES >> 30} GB. Move what the build does not need, or for a "
                    "Dockerfile list it in .dockerignore.",
                )
        return cls(folder, sorted(names))

    def without_evals(self, named: Iterable[str]) -> BuildContext:
        """Leave out evals and their hidden tests, except those that are asked for by name."""
        files = ((n, _ContextFile(self.folder / n)) for n in self.names if could_be_eval(n))
        # With a slash, a name also counts if it is a folder of hidden tests.
        prefixes = {f"{posixpath.normpath(name.lstrip('/'))}/" for name in named}
        left_out = about_evals([*self.names, *prefixes], files)
        kept = tuple(each for each in prefixes if {each, each[:-1]} & left_out)
        names = [n for n in self.names if n not in left_out or f"{n}/".startswith(kept)]
        return replace(self, names=names)

    def without(self, secrets: KnownSecrets) -> BuildContext:
        """Return this context with the secrets in its files masked."""
        masked = {}
        for name in self.names if secrets else ():
            path = self.folder / name
            if name.endswith(".git/HEAD"):
                secrets.refuse_history(path.parent, Code.IMAGE_CONFIG, "List it in .dockerignore.")
            if stat.S_ISREG(path.lstat().st_mode):
                with path.open("rb") as file:
                    if secrets.are_in(file):
                        masked[name] = secrets.masked(path.read_bytes())
        return replace(self, masked=masked)

    def digest(self) -> str:
        """Return a hash of the names, contents and executable bits, but not of times or owners."""
        whole = hashlib.sha256()
        for name in self.names:
            path, content = self.folder / name, ""
            mode = path.lstat().st_mode
            if stat.S_ISLNK(mode):
                content = str(path.readlink())
            elif name in self.masked:
                content = hashlib.sha256(self.masked[name]).hexdigest()
            elif stat.S_ISREG(mode):
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest()
            whole.update(ascii((name, stat.S_IFMT(mode), _permissions(mode), content)).encode())
        return whole.hexdigest()


@contextmanager
def archive(
    texts: Mapping[str, str], context: BuildContext | None = None, under: str = ""
) -> Iterator[IO[bytes]]:
    """Yield a tar of the context, placed in the folder `under`, and of `texts` by their paths."""
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w") as tar:
            # These go first, since BuildKit does not know a tar that starts with a PAX header.
            for path, text in texts.items():
                encoded = text.encode()
                member = tarfile.TarInfo(path.lstrip("/"))
                member.size = len(encoded)
                tar.addfile(member, io.BytesIO(encoded))
            if context:
                for name in (name for name in context.names if name not in texts):
                    path = f"{under}/{name}"
                    if (data := context.masked.get(name)) is None:
                        tar.add(context.folder / name, path, recursive=False, filter=_as_root)
                    else:
                        member = _as_root(tar.gettarinfo(context.folder / name, path))
                        member.type, member.size = tarfile.REGTYPE, len(data)
                        tar.addfile(member, io.BytesIO(data))
        file.seek(0)
        yield file


def _as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = _permissions(member.mode)
    return member


def _permissions(mode: int) -> int:
    """Make a file readable whatever the user's umask was, since the agent is not root."""
    return 0o755 if mode & stat.S_IXUSR else 0o644
