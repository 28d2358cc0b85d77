"""Runs git in the user's repository, to note the state that a run started from and to restore
it."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import one_line

MAX_PATCH_BYTES = 16 * 2**20
"""The limit for the total size of the uncommitted files, and for the size of their patch."""

MAX_ANCESTORS = 10_000

_REPOSITORY_VARIABLE = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|PREFIX|NAMESPACE|\w*OBJECT_DIRECTOR\w+)"
)


def outside_a_hook(variables: Mapping[str, str]) -> dict[str, str]:
    """Drop the variables that git sets for a hook. With them, git would take any folder for the top
    of the hook's repository."""
    return {k: v for k, v in variables.items() if not _REPOSITORY_VARIABLE.fullmatch(k)}


def head(root: Path) -> tuple[str | None, str | None]:
    """Return the current commit and branch, with None for whichever is missing."""
    with suppress(ReevalError):
        sha, name = git(root, "rev-parse", "HEAD", "--symbolic-full-name", "HEAD").split()
        branch = name.decode(errors="replace").removeprefix("refs/heads/")
        return sha.decode(), None if branch == "HEAD" else branch
    return None, None


def ancestors(root: Path, sha: str | None) -> list[str]:
    """Return the commit and its ancestors, nearest first, or nothing if the repository lacks it."""
    with suppress(ReevalError):
        if sha:
            found = git(root, "rev-list", "--date-order", f"-{MAX_ANCESTORS}", sha, "--")
            return found.decode().split()
    return []


def would_track(path: Path) -> bool:
    """Return whether the file is in a repository, and is either committed or not ignored."""
    with suppress(ReevalError):
        listing = ("ls-files", "--cached", "--others", "--exclude-standard")
        return bool(git(path.parent, *listing, "--", f":(literal){path.name}"))
    return False


def uncommitted(root: Path, sha: str, leave_out: Path) -> bytes:
    """Return a patch of everything that differs from the commit, including untracked files.

    Nothing is written to the repository. Raise `LIMIT_EXCEEDED` if the changes are too large.
    """
    top = path_of(root, "--show-toplevel")
    # Leave out bytecode, which pytest has just written and is not the user's change.
    spec = [".", ":(exclude,glob)**/__pycache__/**"]
    if (history := leave_out.resolve()).is_relative_to(top) and history != top:
        spec.append(f":(exclude,literal){history.relative_to(top)}")
    status = git(top, "status", "--porcelain", "-z", "-uall", "--no-renames", "--", *spec)
    # A name that ends in a slash is another repository.
    paths = [line[3:] for line in status.split(b"\0") if line and not line.endswith(b"/")]
    if not paths:
        return b""
    _check_size(sum(_size(top / os.fsdecode(path)) for path in paths))
    with tempfile.TemporaryDirectory() as scratch:
        alternates = Path(scratch, "info", "alternates")
        alternates.parent.mkdir()
        alternates.write_bytes(bytes(top / path_of(top, "--git-path", "objects")))
        env = {"GIT_OBJECT_DIRECTORY": scratch, "GIT_INDEX_FILE": f"{scratch}/index"}
        git(top, "read-tree", sha, env=env)
        update = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
        git(top, *update, env=env, stdin=b"\0".join(paths))
        patch = git(top, "diff-index", "--cached", "--patch", "--binary", sha, "--", env=env)
    _check_size(len(patch))
    return patch


def check_out(root: Path, sha: str, patch: bytes | None, into: Path) -> Path:
    """Check out a commit and a patch in a detached worktree, and return the project's folder in it.
    If that fails, no worktree is left behind."""
    try:
        git(root, "cat-file", "-e", f"{sha}^{{commit}}")
    except ReevalError:
        message = f"this repository has no commit {sha[:12]}. Fetch it: git fetch origin {sha}"
        raise ReevalError(Code.GIT_FAILED, message) from None
    # --force replaces a worktree whose folder was deleted by hand.
    git(root, "worktree", "add", "--quiet", "--force", "--detach", str(into), sha)
    try:
        if patch:
            git(into, "apply", "--whitespace=nowarn", stdin=patch)
    except ReevalError as error:
        git(root, "worktree", "remove", "--force", str(into))
        message = f"the run's patch does not apply ({error}). For the commit alone, add --no-patch."
        raise ReevalError(Code.BAD_RECORD, message) from None
    return into / path_of(root, "--show-prefix")


def _check_size(size: int) -> None:
    if size > MAX_PATCH_BYTES:
        message = f"the uncommitted files are over {MAX_PATCH_BYTES // 2**20} MB"
        raise ReevalError(Code.LIMIT_EXCEEDED, f"{message}. Commit or ignore the large ones.")


def _size(path: Path) -> int:
    return path.lstat().st_size if os.path.lexists(path) else 0


def path_of(folder: Path, *options: str) -> Path:
    """Return the path that `git rev-parse` prints for these options."""
    return Path(os.fsdecode(git(folder, "rev-parse", *options).removesuffix(b"\n")))


def git(
    folder: Path, *arguments: str, env: dict[str, str] | None = None, stdin: bytes = b""
) -> bytes:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-c", "core.splitIndex=false", *arguments],
            cwd=folder,
            env=outside_a_hook(os.environ) | (env or {}),
            input=stdin,
            capture_output=True,
        )
    except OSError as error:
        message = f"git cannot be run: {error.strerror}. Install it."
        raise ReevalError(Code.GIT_FAILED, message) from None
    if done.returncode:
        stderr = one_line(done.stderr.decode(errors="replace"))
        raise ReevalError(Code.GIT_FAILED, f"git {arguments[0]} failed: {stderr}")
    return done.stdout
