"""The supervisor's own git repository, which holds the marks.

Git is given the files' bytes and is never pointed at the workspace, so the agent's configs, hooks
and .gitattributes have no effect.
"""

from __future__ import annotations

import os

from ..constants import Killed
from ..paths import SandboxPaths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import BinaryIO

EMPTY_TREE = b"4b825dc642cb6eb9a060e54bf8d69288fbee4904"

_VARIABLES = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_FLUSH": "0",
    # Otherwise glibc gives zlib's memory back after each file, and a large mark is 7 times as slow.
    "MALLOC_TOP_PAD_": str(4 << 20),
    # Without these, git may look up its user, with modules that the image's settings name.
    "GIT_COMMITTER_NAME": "reeval",
    "GIT_COMMITTER_EMAIL": "reeval",
}

_FILES = {
    "HEAD": "ref: refs/heads/main\n",
    "info/attributes": "* !diff -text !eol -filter -ident -working-tree-encoding"
    " -export-ignore -export-subst\n",
    "config": """
        [core]
        bigFileThreshold = 8m
        fsync = none
        protectHFS = false
        protectNTFS = false
        quotePath = false
        [pack]
        compression = 1
        [fastimport]
        unpackLimit = 0
        [tar]
        umask = 022
    """,
}


def create(sandbox: SandboxPaths) -> None:
    """Create the repository as `git init` would, without starting a process."""
    for folder in ("objects", "refs", "info"):
        os.mkdir(os.path.join(sandbox.private, folder))
    for name, text in _FILES.items():
        with open(os.path.join(sandbox.private, name), "w") as file:
            file.write(text)


def git(
    sandbox: SandboxPaths,
    *args: str | bytes,
    stdin: Iterable[bytes] = (),
    check: bool = True,
    **env: str,
) -> BinaryIO:
    """Run git to its end, and return its output as an open file."""
    scratch = os.path.join(sandbox.private, f"output-{os.getpid()}")
    output = open(scratch, "w+b")  # noqa: SIM115 (the caller reads it)
    os.unlink(scratch)
    theirs, ours = os.pipe()
    pid = os.posix_spawn(
        sandbox.git,
        ["git", *args],
        {"GIT_DIR": sandbox.private, **_VARIABLES, **env},
        file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 0), (os.POSIX_SPAWN_DUP2, output.fileno(), 1)],
    )
    os.close(theirs)
    try:
        with open(ours, "wb", buffering=1 << 16) as pipe:
            pipe.writelines(stdin)
    finally:
        status = os.waitpid(pid, 0)[1]
        if os.WIFSIGNALED(status):  # An output that was cut short must not pass for an answer.
            raise Killed(f"git {args[0]!s} was killed")
    if status and check:
        raise RuntimeError(f"git {args[0]!s} failed")
    output.seek(0)
    return output


def records(output: BinaryIO) -> list[bytes]:
    """Split what git prints with `-z`."""
    with output:
        return output.read().split(b"\0")[:-1]


def build_tree(sandbox: SandboxPaths, edits: Iterable[bytes], base: bytes = EMPTY_TREE) -> bytes:
    """Apply `edits`, which are git fast-import commands, to a tree. Return the new tree's id."""

    def script() -> Iterator[bytes]:
        yield b"commit refs/scratch\ncommitter reeval <> 0 +0000\ndata 0\n"
        if base != EMPTY_TREE:
            yield b'M 040000 %s ""\n' % base
        yield from edits
        yield b'ls ""\n\nreset refs/scratch\n'

    with git(sandbox, "fast-import", "--quiet", "--depth=0", stdin=script()) as output:
        answer = output.read().split()
    return EMPTY_TREE if answer[0] == b"missing" else answer[2]


def put(path: bytes, mode: bytes, blob: bytes) -> bytes:
    return b"M %s %s %s\n" % (mode, blob, _quote(path))


def delete(path: bytes) -> bytes:
    return b"D %s\n" % _quote(path)


def _quote(path: bytes) -> bytes:
    return b'"%s"' % path.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
