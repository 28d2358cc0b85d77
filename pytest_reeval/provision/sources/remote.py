"""Fetches a commit from a git server into the host's cache."""

from __future__ import annotations

import asyncio
import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.provision.content.cache import digest
from pytest_reeval.provision.sources.repository import Repository, failed, reason, without_login
from pytest_reeval.spec.sources import GitSource

RETRY_DELAYS_SECONDS: tuple[float, ...] = (1, 4)

_SHA = re.compile(r"[0-9a-f]{40}", re.IGNORECASE)
_NO_REF = re.compile(r"couldn't find remote ref|not our ref|invalid refspec")
_NO_ACCESS = re.compile(
    r"could not read (Username|Password)|Authentication failed|Permission denied"
    r"|Host key verification failed|error: 40[13]"
)
_TRANSIENT = re.compile(
    r"Could not resolve|Failed to connect|Couldn't connect|Connection (refused|reset|closed)"
    r"|timed out|too slow|early EOF|unexpected disconnect|hung up|Empty reply|RPC failed"
    r"|Network is unreachable|error: (408|429|5\d\d)"
)
_WHOLE_HISTORY = f"--depth={2**31 - 1}"


@dataclass(frozen=True)
class GitRemote:
    url: str

    source: GitSource
    """What the user declared. For a submodule, that is the repository at the top."""

    is_trusted: bool = True
    """False if a server's repository gave the URL, which then may not lead to this machine."""

    @property
    def is_on_this_machine(self) -> bool:
        return self.url.startswith(("/", "file://"))

    def credentials(self, host: Host) -> tuple[str, ...]:
        """Return git's options for a helper that gives the token to the declared server only."""
        if not (token := self.source.token):
            return ()
        if not host.variables.get(token):
            fix = "Set it in the environment or .env.local."
            raise failed(f"its token variable {token} is not set. {fix}")
        url = urlsplit(self.source.repo)
        server = f"{url.scheme}://{url.netloc}"
        helper = rf"""printf 'username=x-access-token\npassword=%s\n' "${token}";"""
        settings = (
            f"credential.{server}.helper=",
            f"credential.{server}.helper=!f() {{ {helper} }}; f",
            # A machine that has a token seldom has a key for the submodules that name SSH.
            f"url.{server}/.insteadOf=git@{url.hostname}:",
            f"url.{server}/.insteadOf=ssh://git@{url.hostname}/",
        )
        return tuple(word for setting in settings for word in ("-c", setting))

    def without_token(self, text: str, host: Host) -> str:
        token = host.variables[self.source.token] if self.source.token else None
        return text.replace(token, "[REDACTED]") if token else text

    async def fetch(self, ref: str, host: Host) -> tuple[Repository, str]:
        """Return the cache's repository, and the commit that `ref` names in this run."""
        folder = host.cache / "git" / digest(self.url)[:24]
        limits = {} if self.is_trusted else {"GIT_PROTOCOL_FROM_USER": "0"}
        repository = Repository.bare(folder, host, **limits)
        token = self.source.token and (self.source.token, self.source.repo)
        key = f"git fetch {digest(self.url, ref, token, self.is_trusted)}"
        return repository, await host.once(key, lambda: self._fetch(repository, ref))

    async def _fetch(self, repository: Repository, ref: str) -> str:
        from filelock import AsyncFileLock

        pinned, say = _SHA.fullmatch(ref), repository.host.say
        # Git sets a ref only after all of its objects have arrived, so one that exists is complete.
        local = f"refs/fetched/{digest(ref)[:24]}"
        repository.folder.mkdir(parents=True, exist_ok=True)
        async with AsyncFileLock(repository.folder.with_suffix(".lock")):
            if pinned and (commit := await repository.resolve(f"{local}^{{commit}}")):
                return commit
            for left_by_a_killed_run in repository.folder.rglob("*.lock"):
                left_by_a_killed_run.unlink()
            await repository.run("init", "--bare", "--template=")
            say(f"fetching {without_login(self.url)} at {ref}")
            if not await self._download(repository, ref, "--depth=1", f"+{ref}:{local}"):
                await self._download(repository, ref, _WHOLE_HISTORY, "+refs/*:refs/all/*")
                await repository.run("update-ref", local, ref)
            fetched = (repository.folder / "FETCH_HEAD").read_bytes()
            commit = await repository.resolve(f"{local}^{{commit}}")
        if not commit:
            raise failed(no_ref(ref))
        if not pinned and b"\ttag '" not in fetched:
            say(f"warning: {self.source.address} can move. To pin it, set ref to {commit}.")
        return commit

    async def _download(self, repository: Repository, ref: str, depth: str, refspec: str) -> bool:
        """Run `git fetch`. Return False if the server gives out no commit by its SHA."""
        command = (
            *self.credentials(repository.host),
            *("-c", f"core.hooksPath={os.devnull}"),
            *("fetch", "--quiet", depth, "--no-tags", "--no-auto-gc"),
            *("--no-recurse-submodules", "--", self.url, refspec),
        )
        for pause in (0, *RETRY_DELAYS_SECONDS):
            await asyncio.sleep(pause)
            fetched = await repository.run(*command)
            if fetched.ok or "unadvertised object" in fetched.stderr:
                return fetched.ok
            error = self._explain(ref, fetched.stderr)
            if not error.code.retryable:
                break
        raise ReevalError(error.code, self.without_token(error.message, repository.host))

    def _explain(self, ref: str, stderr: str) -> ReevalError:
        why, token = reason(stderr), self.source.token
        if _NO_REF.search(stderr):
            short = re.fullmatch(r"[0-9a-f]{4,39}", ref)
            return failed(no_ref(ref) + (" A commit needs all 40 characters." if short else ""))
        if "transport 'file' not allowed" in stderr:
            return failed("it is on this machine, where a remote repository may not lead.")
        if _NO_ACCESS.search(stderr):
            if token and self.url.split("/")[:3] == self.source.repo.split("/")[:3]:
                return failed(f"the token in {token} was refused ({why}).")
            fix = "Give it a token=, set up" if self.url == self.source.repo else "Set up"
            return failed(
                "it is not readable with this machine's git credentials, or does not exist "
                f"({why}). {fix} a credential helper or load an SSH key."
            )
        if _TRANSIENT.search(stderr):
            return ReevalError(Code.FETCH_TRANSIENT, f"it could not be fetched ({why}).")
        fix = "Check the URL; a private repository also needs this machine's git credentials."
        return failed(f"it could not be fetched ({why}). {fix}")


def no_ref(ref: str) -> str:
    return f'the repository has no ref "{ref}" (a branch, tag or commit SHA).'
