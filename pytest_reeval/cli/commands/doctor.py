"""`reeval doctor`: each thing that would stop a run, with its fix."""

from __future__ import annotations

import platform
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import click

from pytest_reeval.cli.options import config_option, profile_option
from pytest_reeval.cli.output import CommandOutput
from pytest_reeval.cli.planning import CollectionError, plan
from pytest_reeval.common.errors import Code, Exit, ReevalError
from pytest_reeval.common.text import plural
from pytest_reeval.history import git
from pytest_reeval.history.scan import Scanner
from pytest_reeval.plan.project import Project
from pytest_reeval.plan.validation import distinct_cells
from pytest_reeval.pytest_plugin.collection.selection import Selection
from pytest_reeval.run import preflight

_TONES = {"ok": "good", "warn": "warning", "fail": "bad"}


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warn", "fail"]
    message: str
    fix: str | None = None


@click.command()
@click.argument("paths", nargs=-1)
@config_option
@profile_option
@click.pass_obj
def doctor(
    output: CommandOutput, paths: Sequence[str], config: Path | None, profile: str | None
) -> int:
    """Check the config, the evals in PATHS, the keys and the sandboxes.

    It builds and spends nothing.
    """
    findings = list(examine(plan(paths, config=config, profile=profile)))
    output.data = {"checks": [asdict(finding) for finding in findings]}
    for finding in findings:
        output.say(
            f"{finding.status:<5} {finding.check:<8} {finding.message}", _TONES[finding.status]
        )
        if finding.fix:
            output.say(f"{'':<15}fix: {finding.fix}")
    problems, warnings = (sum(f.status == status for f in findings) for status in ("fail", "warn"))
    run = shlex.join(["reeval", "run", *paths])
    then = "Fix them, then run reeval doctor again." if problems else f"Next: {run}"
    output.say(f"\n{plural(problems, 'problem')}, {plural(warnings, 'warning')}. {then}")
    return Exit.FAILED if problems else Exit.OK


def examine(selection: Selection) -> Iterator[Finding]:
    versions = ", ".join(f"{name} {version(name)}" for name in ("pytest-reeval", "pytest"))
    yield Finding("runtime", "ok", f"{versions}, Python {platform.python_version()}")
    for error in selection.problems:
        if error.code is Code.NOTHING_TO_RUN:
            problem, fix = _split(error.message)
            yield Finding("evals", "fail", f"no eval was found: {problem}", fix)
        elif isinstance(error, CollectionError):
            fix = "Correct that. If it is no eval, name the evals' folder: reeval doctor evals"
            yield Finding("evals", "fail", error.message, fix)
        else:
            yield _failure("config", error)
    if not (project := selection.project) or not selection.plan:
        return
    evals = plural(len({planned.eval for planned in selection.to_run}), "eval")
    attempts, limit = len(selection.to_run), project.budget.attempts
    yield Finding("evals", "ok", f"{evals}, {plural(attempts, 'attempt')}")
    if limit and attempts > limit:
        problem = f"a run of them all is over budget.attempts {limit}"
        yield Finding("budget", "warn", problem, "Select some with -m or -k, or raise the budget.")
    yield from (Finding("evals", "warn", note) for note in selection.plan.notes)
    yield from _keys(project, selection)
    for backend in dict.fromkeys(cell.sandbox for cell in distinct_cells(selection.to_run)):
        for engine, each in backend.per_engine().items():
            name = f"{backend.name} on {engine}" if engine else backend.name
            yield _attempt("sandbox", name, each.diagnose)
    yield from _env_files(project)


def _keys(project: Project, selection: Selection) -> Iterator[Finding]:
    cells = distinct_cells(selection.to_run)
    try:
        routes = preflight.routes_of(project, cells)
    except ReevalError as error:
        yield _failure("config", error)
        return
    for route, user in routes.items():
        yield _attempt("key", user, partial(preflight.check_keys, project, {route: user}))
    try:
        notes = preflight.check_prices(project, routes, cells)
        yield from (Finding("budget", "warn", *_split(note)) for note in notes)
    except ReevalError as error:
        yield _failure("budget", error)
    needed = {s.variable for cell in cells for s in cell.recipe.secrets() if not s.optional}
    for name in sorted(needed - project.variables.keys()):
        yield Finding("secret", "fail", f"{name} is not set", f"Add {name}=... to .env.local.")


def _env_files(project: Project) -> Iterator[Finding]:
    scanner = Scanner(project.variables, ())
    for path in sorted(project.root.glob(".env*")):
        if not path.is_file() or not git.would_track(path):
            continue
        if path.name in (".env", ".env.local"):
            problem = f"git does not ignore {path.name}, where keys are kept"
            fix = f"Add {path.name} to .gitignore. If it was committed, replace its keys."
            yield Finding("ignores", "warn" if path.name == ".env" else "fail", problem, fix)
        elif found := scanner.finding(path.name, path.read_bytes()):
            fix = "Move it to .env.local. If it was committed, replace the key."
            yield Finding("ignores", "warn", f"git does not ignore {found}", fix)


def _attempt(check: str, subject: str, work: Callable[[], object]) -> Finding:
    try:
        return Finding(check, "ok", f"{subject}: {work() or 'ready'}")
    except ReevalError as error:
        return _failure(check, error)


def _failure(check: str, error: ReevalError) -> Finding:
    problem, fix = _split(error.message)
    return Finding(check, "fail", problem, fix or "Correct that, where it is set.")


def _split(message: str) -> tuple[str, str | None]:
    """An error's first sentence is its problem, and the rest is its fix."""
    problem, *fix = re.split(r"\. (?=[A-Z])", message, maxsplit=1)
    return problem, fix[0] if fix else None
