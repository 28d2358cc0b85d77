"""What a run tells GitHub Actions: its id, its summary, and where it failed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytest_reeval.common.text import printable
from pytest_reeval.results.arms import groups
from pytest_reeval.results.record import Eval, Run
from pytest_reeval.results.render import as_markdown
from pytest_reeval.results.summary import sections

MAX_SUMMARY_BYTES = 1_000_000
"""GitHub drops a step's summary that is over 1 MiB."""


def set_run_id(run: Run) -> None:
    _append("GITHUB_OUTPUT", f"run-id={run.run_id}\n".encode())


def add_summary(run: Run) -> None:
    summary = as_markdown(run).encode()
    if len(summary) > MAX_SUMMARY_BYTES:
        summary = summary[:MAX_SUMMARY_BYTES].rpartition(b"\n")[0]
        summary += b"\n\nThe rest is in the run's summary.md."
    _append("GITHUB_STEP_SUMMARY", summary + b"\n")


def error_annotations(run: Run, root: Path) -> Iterator[str]:
    """A workflow command for each eval that failed or met an infra error, to be printed."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    for section, cases in zip(sections(run), groups(run.evals).values(), strict=True):
        if section.tone == "bad" or any(cell.infra_error for case in cases for cell in case.cells):
            level = "error" if section.tone == "bad" else "warning"
            said = [remark.text for remark in section.remarks if remark.tone in ("bad", "warning")]
            properties = f"file={_property(_file(cases[0], root))},title={_property(section.id)}"
            yield f"::{level} {properties}::" + _data("\n".join(said) or section.word)


def _file(case: Eval, root: Path) -> str:
    """An eval's id may be a name that it chose, and a node id starts from pytest's rootdir."""
    names = [case.id, *(attempt.id for attempt in case.attempts[:1])]
    paths = (top / name.partition("::")[0] for name in names for top in (root, *root.parents))
    path = next(filter(os.path.isfile, paths), root)
    return os.path.relpath(path, os.environ.get("GITHUB_WORKSPACE") or root)


def _data(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


def _append(variable: str, content: bytes) -> None:
    # A container that a step starts inherits the variable, and not the file.
    with suppress(KeyError, OSError), open(os.environ[variable], "ab") as file:
        file.write(content)
