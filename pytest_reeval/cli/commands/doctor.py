"""`reeval doctor`, which finds what would stop a run, and `reeval report`, which bundles that."""

from __future__ import annotations

import io
import json
import platform
import re
import shlex
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Literal

import click

from pytest_reeval.cli.options import selection_options
from pytest_reeval.cli.output import CommandOutput
from pytest_reeval.cli.planning import CollectionError, plan
from pytest_reeval.cli.project_runs import ProjectRuns, reads_runs
from pytest_reeval.common.errors import Code, Exit, ReevalError
from pytest_reeval.common.text import plural, shown
from pytest_reeval.history import git
from pytest_reeval.history.scan import Scanner
from pytest_reeval.history.stored import StoredRun
from pytest_reeval.plan.project import Project, read_variables
from pytest_reeval.plan.validation import distinct_cells
from pytest_reeval.pytest_plugin.collection.selection import Selection
from pytest_reeval.results.redaction import Redactor
from pytest_reeval.results.render import as_markdown
from pytest_reeval.results.store import DEBUG_FILES, Store, writing
from pytest_reeval.run import preflight

_TONES = {"ok": "good", "warn": "warning", "fail": "bad"}


MAX_REPORTED_ATTEMPTS = 5

_LOGS = ("attempt.json", "transcript.jsonl", "setup.log")


@dataclass(frozen=True)
class Diagnosis:
    check: str
    status: Literal["ok", "warn", "fail"]
    message: str
    fix: str | None = None


@click.command()
@selection_options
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


def examine(selection: Selection) -> Iterator[Diagnosis]:
    versions = ", ".join(f"{name} {version(name)}" for name in ("pytest-reeval", "pytest"))
    yield Diagnosis("runtime", "ok", f"{versions}, Python {platform.python_version()}")
    for error in selection.problems:
        if error.code is Code.NOTHING_TO_RUN:
            problem, fix = _split(error.message)
            yield Diagnosis("evals", "fail", f"no eval was found: {problem}", fix)
        elif isinstance(error, CollectionError):
            fix = "Correct that. If it is no eval, name the evals' folder: reeval doctor evals"
            yield Diagnosis("evals", "fail", error.message, fix)
        else:
            yield _failure("config", error)
    if not (project := selection.project) or not selection.plan:
        return
    evals = plural(len({planned.eval for planned in selection.to_run}), "eval")
    attempts, limit = len(selection.to_run), project.budget.attempts
    yield Diagnosis("evals", "ok", f"{evals}, {plural(attempts, 'attempt')}")
    if limit and attempts > limit:
        problem = f"a run of them all is over budget.attempts {limit}"
        yield Diagnosis(
            "budget", "warn", problem, "Select some with -m or -k, or raise the budget."
        )
    yield from (Diagnosis("evals", "warn", note) for note in selection.plan.notes)
    yield from _keys(project, selection)
    for backend in dict.fromkeys(cell.sandbox for cell in distinct_cells(selection.to_run)):
        for engine, each in backend.per_engine().items():
            name = f"{backend.name} on {engine}" if engine else backend.name
            yield _diagnose("sandbox", name, each.diagnose)
    yield from _env_files(project)


def _keys(project: Project, selection: Selection) -> Iterator[Diagnosis]:
    cells = distinct_cells(selection.to_run)
    try:
        routes = preflight.routes_of(project, cells)
    except ReevalError as error:
        yield _failure("config", error)
        return
    for route, user in routes.items():
        yield _diagnose("key", user, partial(preflight.check_keys, project, {route: user}))
    try:
        notes = preflight.check_prices(project, routes, cells)
        yield from (Diagnosis("budget", "warn", *_split(note)) for note in notes)
    except ReevalError as error:
        yield _failure("budget", error)
    needed = {s.variable for cell in cells for s in cell.recipe.secrets() if not s.optional}
    for name in sorted(needed - project.variables.keys()):
        yield Diagnosis("secret", "fail", f"{name} is not set", f"Add {name}=... to .env.local.")


def _env_files(project: Project) -> Iterator[Diagnosis]:
    scanner = Scanner(project.variables, ())
    for path in sorted(project.root.glob(".env*")):
        if not path.is_file() or not git.would_track(path):
            continue
        if path.name in (".env", ".env.local"):
            problem = f"git does not ignore {path.name}, where keys are kept"
            fix = f"Add {path.name} to .gitignore. If it was committed, replace its keys."
            yield Diagnosis("ignores", "warn" if path.name == ".env" else "fail", problem, fix)
        elif found := scanner.finding(path.name, path.read_bytes()):
            fix = "Move it to .env.local. If it was committed, replace the key."
            yield Diagnosis("ignores", "warn", f"git does not ignore {found}", fix)


def _diagnose(check: str, subject: str, work: Callable[[], object]) -> Diagnosis:
    """Run one check, and report what it returns or raises."""
    try:
        return Diagnosis(check, "ok", f"{subject}: {work() or 'ready'}")
    except ReevalError as error:
        return _failure(check, error)


def _failure(check: str, error: ReevalError) -> Diagnosis:
    problem, fix = _split(error.message)
    return Diagnosis(check, "fail", problem, fix or "Correct that, where it is set.")


def _split(message: str) -> tuple[str, str | None]:
    """Split a message into the problem, which is its first sentence, and the fix."""
    problem, *fix = re.split(r"\. (?=[A-Z])", message, maxsplit=1)
    return problem, fix[0] if fix else None


@click.command()
@click.argument("run", required=False)
@click.option("--out", type=Path, help="Where to write it [.reeval/reports/RUN.tar.gz].")
@reads_runs
def report(reader: ProjectRuns, run: str | None, out: Path | None) -> None:
    """Bundle versions, the doctor's findings, and RUN's summary and first failures, redacted."""
    archive, output = reader.archive, reader.output
    store = archive.store
    stored = archive.open(run or "latest") if run or archive.runs(1) else None
    texts = {"machine.json": json.dumps(_machine(reader.paths.config), indent=1)}
    texts |= dict(_files(store, stored)) if stored else {}
    redactor = Redactor(read_variables(store.root), stored.run.secret_variables if stored else ())
    path = out or store.home / "reports" / f"{stored.id if stored else 'report'}.tar.gz"
    with writing(path, "Pass another --out."):
        if not out:
            store.create()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(path, "w:gz") as bundle:
            for name, text in texts.items():
                private = text.replace(str(store.root), "<project>").replace(str(Path.home()), "~")
                content = redactor.text(private).encode(errors="replace")
                member = tarfile.TarInfo(f"reeval-report/{name}")
                member.size = len(content)
                bundle.addfile(member, io.BytesIO(content))
    output.data = {"path": path, "files": list(texts)}
    output.say(f"Wrote {shown(path)}. Nothing was sent.")
    output.say(
        "Secrets are masked, but it holds prompts and transcripts: read it before you share it."
    )


def _machine(config: Path | None) -> dict[str, object]:
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "doctor": [asdict(finding) for finding in examine(plan(config=config))],
        "packages": sorted(f"{package.name} {package.version}" for package in distributions()),
    }


def _files(store: Store, stored: StoredRun) -> Iterator[tuple[str, str]]:
    yield "summary.md", as_markdown(stored.run)
    failed = [attempt for attempt in stored.run.attempts if attempt.error]
    failed.sort(key=lambda attempt: attempt.outcome != "infra_error")
    debug = stored.debug_data(store)
    for number, attempt in enumerate(failed[:MAX_REPORTED_ATTEMPTS], 1):
        for source, names in (stored, _LOGS), (debug, DEBUG_FILES):
            for name in names:
                if content := source.read(f"{attempt.folder}/{name}"):
                    yield f"attempts/{number}/{name}", content.decode(errors="replace")
