"""Runs the host's git in a repository, and reads files exactly as they were committed."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import IO, NamedTuple

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.history.git import outside_a_hook
from pytest_reeval.provision.content.tree import Mode, TreeEntry
from pytest_reeval.provision.sources import programs

_ENTRY = re.compile(r"(\d+) \w+ (\w+)\t([^\0]+)\0")
_MODES: dict[str, Mode] = {"100755": "executable", "120000": "symlink", "160000": "folder"}
_LEADS_OUT = re.compile(r"[\t/](?:\.\.[/\0]|/)")
_MANY_FILES = 1000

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


class GitEntry(NamedTuple):
    """A file's blob or, with the mode "folder", a submodule's commit."""

    id: str
    mode: Mode


GitEntries = dict[str, GitEntry]


@dataclass(frozen=True)
class Repository:
    folder: Path
    host: Host
    variables: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def bare(cls, folder: Path, host: Host, **variables: str) -> Repository:
        return cls(folder, host, {"GIT_DIR": str(folder), **variables})

    @property
    def _env(self) -> dict[str, str]:
        return {**outside_a_hook(self.host.variables), **_SETTINGS, **self.variables}

    async def run(self, *arguments: str, stdin: Iterable[bytes] = ()) -> programs.ProgramOutput:
        return await programs.run(["git", *arguments], self._env, self.folder, stdin)

    async def output(self, *arguments: str, stdin: Iterable[bytes] = ()) -> str:
        """Return what a command prints, or raise if it fails."""
        ran = await self.run(*arguments, stdin=stdin)
        if not ran.ok:
            raise failed(f"could not be read ({reason(ran.stderr)})")
        return ran.stdout

    async def answer(self, *arguments: str) -> str | None:
        """Return the line that a command prints, or None if it fails."""
        ran = await self.run(*arguments)
        return ran.stdout.removesuffix("\n") if ran.ok else None

    async def resolve(self, revision: str) -> str | None:
        return await self.answer("rev-parse", "--verify", "--quiet", "--end-of-options", revision)

    async def config(self, *options: str) -> dict[str, str]:
        """Return the settings of the file that `options` select, such as `--local`."""
        listed = await self.output("config", "--list", "--null", "--no-includes", *options)
        return dict(each.partition("\n")[::2] for each in listed.split("\0")[:-1])

    async def list_tree(self, tree: str) -> GitEntries:
        listed = await self.output("ls-tree", "-r", "-z", "--full-tree", tree)
        if _LEADS_OUT.search(listed):
            raise failed("the repository has a path that leads out of it")
        return {
            path: GitEntry(id, _MODES.get(mode, "file"))
            for mode, id, path in _ENTRY.findall(listed)
            if "/.git/" not in f"/{path.lower()}/"
        }

    def read(self, files: Mapping[str, GitEntry]) -> Iterator[tuple[str, TreeEntry]]:
        """Yield files, with no attribute or filter applied. This blocks."""
        blobs = [entry.id for entry in files.values()]
        # Git takes longer to find a file than we take to pack it, so two take turns.
        count = 2 if len(blobs) > _MANY_FILES else 1
        with ExitStack() as stack:
            outputs = [stack.enter_context(self._contents(blobs[n::count])) for n in range(count)]
            for (path, (_, mode)), output in zip(files.items(), cycle(outputs)):
                header = output.readline().split()
                if len(header) != 3:
                    raise failed(f"the repository lacks the contents of {path}")
                yield path, TreeEntry(output.read(int(header[2])), mode)
                output.read(1)

    @contextmanager
    def _contents(self, blobs: list[str]) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as listed:
            listed.writelines(f"{blob}\n".encode() for blob in blobs)
            listed.seek(0)
            with subprocess.Popen(
                ["git", "cat-file", "--batch", "--buffer"],
                bufsize=2**16,
                env=self._env,
                cwd=self.folder,
                stdin=listed,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ) as git:
                assert git.stdout
                yield git.stdout


def reason(stderr: str) -> str:
    lines = [line for line in stderr.splitlines() if line and not line.lower().startswith("warn")]
    return without_login(lines[0].removeprefix("fatal: ")) if lines else "git gave no reason"


def without_login(text: str) -> str:
    """Return text that may be shown, although a URL in it came from a repository or its config."""
    printable = "".join(filter(str.isprintable, text)).strip()
    return re.sub(r"(https?://)[^/\s]*@", r"\1", printable)


def failed(message: str) -> ReevalError:
    return ReevalError(Code.FETCH_FAILED, message)
