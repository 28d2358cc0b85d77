"""Fetches a commit to the host, and reads its files exactly as they were committed."""

from __future__ import annotations

import asyncio
import os
import posixpath
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.common.text import comma_separated
from pytest_reeval.history.git import outside_a_hook
from pytest_reeval.provision.content.cache import digest
from pytest_reeval.provision.content.tree import Mode, TreeEntry, checked_path, parents
from pytest_reeval.provision.sources import programs
from pytest_reeval.spec.sources import GitSource

RETRY_DELAYS_SECONDS: tuple[float, ...] = (1, 4)

_SHA = re.compile(r"[0-9a-f]{40}", re.IGNORECASE)
_NO_REF = re.compile(r"couldn't find remote ref|not our ref|unadvertised object|invalid refspec")
_NO_ACCESS = re.compile(
    r"could not read (Username|Password)|Authentication failed|Permission denied"
    r"|Host key verification failed|error: 40[13]"
)
_TRANSIENT = re.compile(
    r"Could not resolve|Failed to connect|Couldn't connect|Connection (refused|reset|closed)"
    r"|timed out|too slow|early EOF|unexpected disconnect|hung up|Empty reply|RPC failed"
    r"|Network is unreachable|error: (408|429|5\d\d)"
)
_MODES: dict[str, Mode] = {"100755": "executable", "120000": "symlink"}

_SETTINGS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_HTTP_LOW_SPEED_LIMIT": "1",
    "GIT_HTTP_LOW_SPEED_TIME": "120",
    "LC_ALL": "C",
}


@dataclass(frozen=True)
class Repository:
    folder: Path
    host: Host
    bare: bool = False

    @property
    def _env(self) -> dict[str, str]:
        env = outside_a_hook(self.host.variables) | _SETTINGS
        return env | ({"GIT_DIR": str(self.folder)} if self.bare else {})

    async def run(self, *arguments: str) -> programs.ProgramOutput:
        return await programs.run(["git", *arguments], self._env, self.folder)

    async def resolve(self, revision: str) -> str | None:
        found = await self.run("rev-parse", "--verify", "--quiet", "--end-of-options", revision)
        return found.stdout.strip() if found.ok else None

    async def list_tree(self, tree: str) -> dict[str, tuple[str, Mode]]:
        """Return the blob and mode of each file. Submodules are left out."""
        listed = await self.run("ls-tree", "-r", "-z", "--full-tree", tree)
        if not listed.ok:
            raise _failed(f"could not be read ({_reason(listed.stderr)})")
        return {
            checked_path(path, "the repository"): (blob, _MODES.get(mode, "file"))
            for mode, blob, path in re.findall(r"(\d+) blob (\w+)\t([^\0]+)\0", listed.stdout)
            if ".git" not in path.lower().split("/")
        }

    def read(self, files: Mapping[str, tuple[str, Mode]]) -> Iterator[tuple[str, TreeEntry]]:
        """Yield files, ignoring the attributes and filters that `git archive` applies.

        This blocks.
        """
        with tempfile.TemporaryFile() as blobs:
            blobs.writelines(f"{blob}\n".encode() for blob, _ in files.values())
            blobs.seek(0)
            with subprocess.Popen(
                ["git", "cat-file", "--batch", "--buffer"],
                env=self._env,
                cwd=self.folder,
                stdin=blobs,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ) as git:
                assert git.stdout
                for path, (_, mode) in files.items():
                    header = git.stdout.readline().split()
                    if len(header) != 3:
                        raise _failed(f"the repository lacks the contents of {path}")
                    yield path, TreeEntry(git.stdout.read(int(header[2])), mode)
                    git.stdout.read(1)


@dataclass(frozen=True)
class Checkout:
    repository: Repository
    commit: str
    tree: str

    folder: str
    """The path of `tree` in the commit."""


async def check_out(source: GitSource, host: Host) -> Checkout:
    """Find the folder that `source` names. The caller adds the source's name to any error."""
    if source.is_local:
        repository = Repository(Path(source.repo), host)
        commit, prefix = await _find_locally(repository, source.ref or "HEAD")
    else:
        repository = Repository(host.cache / "git" / digest(source.repo)[:24], host, bare=True)
        key = f"git fetch {digest(source.repo, source.ref, source.token)}"
        commit, prefix = await host.once(key, lambda: _fetch(repository, source)), ""
    folder = posixpath.normpath(prefix + source.path)
    found = await repository.resolve(f"{commit}:{'' if folder == '.' else folder}")
    tree = found and await repository.resolve(f"{found}^{{tree}}")
    if tree:
        return Checkout(repository, commit, tree, folder)
    if found:
        raise _failed(f'"{folder}" is a file, not a directory')
    raise _failed(await _no_such_folder(repository, commit, folder))


async def _no_such_folder(repository: Repository, commit: str, folder: str) -> str:
    for parent in (*parents(folder), ""):
        tree = f"{commit}:{parent}"
        listed = await repository.run("ls-tree", "-dz", "--name-only", "--full-tree", tree)
        if listed.ok:
            break
    has = comma_separated(f"{name}/" for name in listed.stdout.split("\0") if name)
    return f'commit {commit[:7]} has no directory "{folder}"; {parent or "its root"} has: {has}'


async def _find_locally(repository: Repository, ref: str) -> tuple[str, str]:
    """Return the commit, and the path of the given folder within its repository."""
    if not repository.folder.is_dir():
        raise _failed("there is no such folder. Paths are relative to the file that declares them.")
    facts = await repository.run("rev-parse", "--is-shallow-repository", "--show-prefix")
    if not facts.ok:
        raise _failed(f"{_reason(facts.stderr)}. For files outside git, use directory().")
    shallow, _, prefix = facts.stdout.removesuffix("\n").partition("\n")
    if commit := await repository.resolve(f"{ref}^{{commit}}"):
        return commit, prefix
    if shallow == "true":
        raise _failed(
            f'it is a shallow clone, so it may not have the ref "{ref}": fetch it (git fetch '
            f"origin {ref}) or clone the full history (fetch-depth: 0 in actions/checkout)."
        )
    raise _failed(_no_ref(ref))


async def _fetch(repository: Repository, source: GitSource) -> str:
    from filelock import AsyncFileLock

    ref = source.ref or "HEAD"
    pinned = _SHA.fullmatch(ref)
    # Git sets a ref only after all of its objects have arrived, so one that exists is complete.
    local = f"refs/fetched/{digest(ref)[:24]}"
    repository.folder.mkdir(parents=True, exist_ok=True)
    async with AsyncFileLock(repository.folder.with_suffix(".lock")):
        if pinned and (commit := await repository.resolve(f"{local}^{{commit}}")):
            return commit
        for left_by_a_killed_run in repository.folder.rglob("*.lock"):
            left_by_a_killed_run.unlink()
        await repository.run("init", "--bare", "--template=")
        repository.host.say(f"fetching {source.repo} at {ref}")
        await _download(repository, source, f"+{ref}:{local}")
        fetched = (repository.folder / "FETCH_HEAD").read_bytes()
        commit = await repository.resolve(f"{local}^{{commit}}")
    if not commit:
        raise _failed(_no_ref(ref))
    if not pinned and b"\ttag '" not in fetched:
        repository.host.say(f"warning: {source.address} can move. To pin it, set ref to {commit}.")
    return commit


async def _download(repository: Repository, source: GitSource, refspec: str) -> None:
    command = (
        *_credentials(source, repository.host),
        *("-c", f"core.hooksPath={os.devnull}"),
        *("fetch", "--quiet", "--depth=1", "--no-tags", "--no-auto-gc"),
        *("--no-recurse-submodules", "--", source.repo, refspec),
    )
    for pause in (0, *RETRY_DELAYS_SECONDS):
        await asyncio.sleep(pause)
        fetched = await repository.run(*command)
        if fetched.ok:
            return
        error = _explain(source, fetched.stderr)
        if not error.code.retryable:
            break
    token = repository.host.variables[source.token] if source.token else None
    raise ReevalError(error.code, error.message.replace(token, "[REDACTED]")) if token else error


def _credentials(source: GitSource, host: Host) -> tuple[str, ...]:
    """Return git's options for a helper that gives the token to this one server only."""
    if not source.token:
        return ()
    if not host.variables.get(source.token):
        fix = "Set it in the environment or .env.local."
        raise _failed(f"its token variable {source.token} is not set. {fix}")
    url = urlsplit(source.repo)
    helper = rf"""printf 'username=x-access-token\npassword=%s\n' "${source.token}";"""
    setting = f"credential.{url.scheme}://{url.netloc}.helper=!f() {{ {helper} }}; f"
    return "-c", "credential.helper=", "-c", setting


def _explain(source: GitSource, stderr: str) -> ReevalError:
    reason = _reason(stderr)
    if _NO_REF.search(stderr):
        ref = source.ref or "HEAD"
        short = re.fullmatch(r"[0-9a-f]{4,39}", ref)
        return _failed(_no_ref(ref) + (" A commit needs all 40 characters." if short else ""))
    if _NO_ACCESS.search(stderr) and source.token:
        return _failed(f"the token in {source.token} was refused ({reason})")
    if _NO_ACCESS.search(stderr):
        return _failed(
            f"it is not readable with this machine's git credentials, or does not exist ({reason})."
            " Give it a token=, set up a credential helper or load an SSH key."
        )
    if _TRANSIENT.search(stderr):
        return ReevalError(Code.FETCH_TRANSIENT, f"it could not be fetched ({reason})")
    fix = "Check the URL; a private repository also needs this machine's git credentials."
    return _failed(f"it could not be fetched ({reason}). {fix}")


def _no_ref(ref: str) -> str:
    return f'the repository has no ref "{ref}" (a branch, tag or commit SHA).'


def _reason(stderr: str) -> str:
    lines = [line for line in stderr.splitlines() if line and not line.lower().startswith("warn")]
    first = lines[0].removeprefix("fatal: ").strip() if lines else "git gave no reason"
    return "".join(filter(str.isprintable, first))


def _failed(message: str) -> ReevalError:
    return ReevalError(Code.FETCH_FAILED, message)
