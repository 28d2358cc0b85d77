"""Checking that a remote worker would run what the user asked for, on the user's files."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TypedDict

import pytest
from pydantic import BaseModel

from pytest_reeval.common.text import shown
from pytest_reeval.history import git
from pytest_reeval.plan.fingerprints.modules import is_library
from pytest_reeval.plan.locate import config_files
from pytest_reeval.plan.validation import distinct_cells
from pytest_reeval.provision.content.cache import digest
from pytest_reeval.provision.content.files import read_local
from pytest_reeval.provision.content.tree import TreeEntry
from pytest_reeval.pytest_plugin.collection.python_files import module_files
from pytest_reeval.pytest_plugin.collection.selection import Selection

SAME_VARIABLES = "Give them the same values of the variables that the project reads."

_SELECTING = {"markexpr": "-m", "keyword": "-k", "deselect": "--deselect"}

_imported: dict[Path, str | None] = {}
"""The digest of each module's file when it was first seen.

A socket server keeps its modules from one run to the next, even if their files have changed.
"""


class WorkerManifest(TypedDict):
    """What a remote worker tells the controller about its version, options, files and plan."""

    version: str
    options: dict[str, object]
    commit: str | None

    files: dict[str, str | None]
    """The digest of each file or folder, by the path that it has on the controller."""

    plan: dict[str, str]


def on_controller(path: Path, config: pytest.Config) -> str:
    """Return the controller's path for what this worker has at `path`."""
    given = config.workerinput["reeval"]  # type: ignore[attr-defined]
    pairs = ((config.invocation_params.dir / Path(root).name, root) for root in given["synced"])
    synced = ((copy, root) for copy, root in pairs if path.is_relative_to(copy))
    here, there = next(synced, (config.rootpath, given["rootdir"]))
    return os.path.normpath(os.path.join(there, os.path.relpath(path, here)))


def make_manifest(config: pytest.Config, selection: Selection) -> WorkerManifest:
    project, plan = selection.project, selection.plan
    assert project
    assert plan

    def is_copied(path: Path) -> bool:
        homes = config.invocation_params.dir, config.rootpath
        return any(map(path.is_relative_to, homes)) and not is_library(path)

    cells = distinct_cells(selection.to_run)
    declared = _paths_in([(cell.environment, cell.sandbox) for cell in cells])
    read = {*config_files(project.root), *(item.path for item in selection.attempts), *declared}
    files = {path: _digest_of(path) for path in filter(is_copied, read)}
    for path in filter(is_copied, map(Path, module_files(list(sys.modules)))):
        files[path] = _imported.setdefault(path, _digest_of(path))
    parts = plan.model_dump(mode="json", exclude={"root", "concurrency", "notes"})
    parts["skips"] = sorted(parts.pop("skipped"))
    return WorkerManifest(
        version=version("pytest-reeval"),
        options=_options(config),
        commit=git.head(project.root)[0],
        files={on_controller(path, config): content for path, content in sorted(files.items())},
        plan={part: digest(value) for part, value in parts.items()},
    )


def differences(
    config: pytest.Config, root: Path, manifest: WorkerManifest, first: WorkerManifest
) -> Iterator[str]:
    """Yield each way in which a worker differs from the controller or the `first`, with its fix."""
    if manifest["version"] != (own := version("pytest-reeval")):
        yield f"has pytest-reeval {manifest['version']}. Install {own} there."
    for name, value in _options(config).items():
        if manifest["options"].get(name) != value:
            yield f"was not given the same {name}. Pass it on the command line, not in a variable."
    if config.getoption("lf", False):
        yield "does not know what failed here, so --lf would run every eval. Use -k."
    commit = git.head(root)[0]
    if commit and manifest["commit"] not in (None, commit):
        yield f"is not at commit {commit[:7]}. Check it out there."
    for path, content in manifest["files"].items():
        if content != _digest_of(Path(path)):
            name = shown(Path(path), config.invocation_params.dir)
            yield (
                f"has another {name} than this machine. Copy it there, with its dot files, "
                "and restart a socket server that has run before."
            )
    for part, value in manifest["plan"].items():
        if value != first["plan"].get(part):
            yield f"plans other {part} than the first worker. {SAME_VARIABLES}"


def _options(config: pytest.Config) -> dict[str, object]:
    values = vars(config.option)
    ours = {name: f"--{name}".replace("_", "-") for name in values if name.startswith("reeval_")}
    # The controller grants the first of these, and the second is a path on each machine.
    del ours["reeval_allow_unsandboxed"], ours["reeval_config"]
    return {flag: values[name] for name, flag in (_SELECTING | ours).items()}


def _digest_of(path: Path) -> str | None:
    if path.is_dir():
        return digest(read_local(path))
    return TreeEntry(path).digest() if path.is_file() else None


def _paths_in(value: object) -> Iterator[Path]:
    parts: Iterable[object] = ()
    match value:
        case Path():
            yield value
        case BaseModel():
            parts = vars(value).values()
        case Mapping():
            parts = value.values()
        case list() | tuple():
            parts = value
    for part in parts:
        yield from _paths_in(part)
