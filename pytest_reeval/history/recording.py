"""Copies a run into the committed history. Runs share no file, so branches merge cleanly."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import listing, shown
from pytest_reeval.history.options import Artifacts
from pytest_reeval.history.scan import Scanner
from pytest_reeval.history.stored import ATTEMPT, PATCH, StoredRun
from pytest_reeval.results.store import writing

# These files must never change, or two branches that each add them would conflict.
_GIT_SETTINGS = {
    ".gitignore": "!*\n.*\n!.git*\n",
    ".gitattributes": "* -text linguist-generated\n",
}


@dataclass(frozen=True)
class Recording:
    path: Path
    is_new: bool
    warning: str | None = None
    """Why worktree.patch was left out."""


def record(
    stored: StoredRun,
    history: Path,
    *,
    artifacts: Artifacts,
    scanner: Scanner | None,
    allow_incomplete: bool = False,
) -> Recording:
    """Copy all of the run into the history, or none of it. Committing is left to the user."""
    target = history / stored.path.name
    if stored.state == "live":
        message = f"run {stored.id} is still going on. Record it when it ends: reeval status"
        raise ReevalError(Code.RUN_LIVE, message)
    with writing(history, "Fix that, then: reeval record"):
        content = stored.path.read_bytes()
        if target.is_file() and target.read_bytes() == content:
            return Recording(target, is_new=False)
        if stored.state != "complete" and not allow_incomplete:
            message = f"run {stored.id} is not complete. Finish it with `reeval run --resume`"
            raise ReevalError(Code.RUN_INCOMPLETE, f"{message}, or pass --allow-incomplete.")
        with tempfile.TemporaryDirectory(dir=stored.path.parent, prefix=".") as staging:
            findings = _stage(stored, content, Path(staging), artifacts, scanner)
            in_patch = findings.pop(PATCH, None)
            if findings:
                raise _secret_found(stored, list(findings.values()))
            _publish(Path(staging), target)
    return Recording(target, is_new=True, warning=in_patch and patch_warning(in_patch))


def patch_warning(finding: str) -> str:
    return (
        "the uncommitted changes were not kept with the run, as they may hold a secret: "
        f"{finding}. Move it to a file that git ignores, such as .env.local."
    )


def _stage(
    stored: StoredRun, content: bytes, staging: Path, artifacts: Artifacts, scanner: Scanner | None
) -> dict[str, str]:
    """Copy the files that hold no secret to `staging`, and return a finding for each other file."""
    findings = {}

    def copy(name: str, content: bytes, to: Path) -> None:
        if scanner and (finding := scanner.finding(name, content)):
            findings[name] = finding
        else:
            to.parent.mkdir(parents=True, exist_ok=True)
            to.write_bytes(content)

    copy(stored.path.name, content, staging / stored.path.name)
    for name in _wanted(stored, artifacts):
        if (found := stored.read(name)) is not None:
            copy(name, found, staging / stored.id / name)
    return findings


def _wanted(stored: StoredRun, artifacts: Artifacts) -> Iterator[str]:
    """Yield the names of the run's files that are to be recorded."""
    yield from ("summary.md", PATCH)
    for attempt in stored.run.attempts:
        went_wrong = attempt.outcome in ("fail", "infra_error")
        with_files = artifacts == "all" or (artifacts == "failures" and went_wrong)
        for name in stored.files(attempt.folder) if attempt.folder else ():
            # attempt.json is needed only if the run did not end, as its record then lacks the
            # attempts.
            is_wanted = not stored.run.ended_at if Path(name).name == ATTEMPT else with_files
            if is_wanted:
                yield name


def _publish(staging: Path, target: Path) -> None:
    history, folder = target.parent, target.with_suffix("")
    history.mkdir(parents=True, exist_ok=True)
    for name, text in _GIT_SETTINGS.items():
        with suppress(FileExistsError), (history / name).open("x") as file:
            file.write(text)
    if folder.is_symlink():
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    if (staging / folder.name).exists():
        shutil.move(staging / folder.name, folder)
    # Move the record last, so that a reader who finds it also finds its files.
    target.unlink(missing_ok=True)
    shutil.move(staging / target.name, target)


def _secret_found(stored: StoredRun, findings: list[str]) -> ReevalError:
    title = f"run {stored.id} was not recorded, as these files may hold a secret"
    advice = f"They are in {shown(stored.folder)}. If none does: reeval record --skip-secret-scan"
    return ReevalError(Code.SECRET_FOUND, f"{listing(title, findings)}\n{advice}")
