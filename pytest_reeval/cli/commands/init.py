"""`reeval init`, which writes a working project in one step."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path

import click

from pytest_reeval.cli.output import CommandOutput
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.plan.locate import config_files
from pytest_reeval.plan.project import read_variables
from pytest_reeval.spec import default_models

AGENTS = {
    "claude-code": (default_models.CLAUDE, "ANTHROPIC_API_KEY"),
    "codex": (default_models.GPT, "OPENAI_API_KEY"),
    "gemini": (default_models.GEMINI, "GEMINI_API_KEY"),
}
"""For each kind of harness, a model to start with and the variable that holds its key."""

IGNORED = (".reeval/", ".env", ".env.local")

_BUDGET = "budget: {attempts: 50, usd: 10, duration: 30m}\n"
_FAKES = f"""\
# A scripted agent in a temporary folder, which needs no key and no Docker.
# For a real agent, put this line in place of `sandbox` and `harness`:
#
#   harness: {{kind: claude-code, model: {default_models.CLAUDE}}}
sandbox: {{kind: fake}}
harness:
  kind: fake
  files: {{greet.py: "def greet(name):\\n    return f'Hello, {{name}}!'\\n"}}
"""


@click.command()
@click.argument("folder", default=".", type=click.Path(path_type=Path))
@click.option(
    "--harness",
    type=click.Choice([*AGENTS, "fake"]),
    help="The agent. By default, the first whose key is set, or else the fake.",
)
@click.pass_obj
def init(output: CommandOutput, folder: Path, harness: str | None) -> None:
    """Write a config, a first eval and the ignores into FOLDER. Nothing is overwritten.

    If FOLDER is a skill, the eval is a file of cases for it.
    """
    folder = folder.parent if folder.name == "SKILL.md" else folder
    skill = folder if (folder / "SKILL.md").is_file() else None
    if skill:
        folder = _project_of(skill)
        skill = _as_collected(skill, folder)
    variables = read_variables(folder)
    harness = harness or next((k for k, (_, key) in AGENTS.items() if key in variables), "fake")
    existing = config_files(folder)
    config = existing[0] if existing else folder / "reeval.yaml"
    first, text = _first_eval(folder, skill)
    wanted = {config: _config_for(harness), first: text}
    chosen = None if existing else harness
    output.data = _write(output, folder, wanted) | {"harness": chosen}
    output.say("\nNext:")
    if skill:
        output.say(f"  fill in each TODO in {first}")
    for step in _next_steps(folder, first, chosen, variables):
        output.say(f"  {step}")


def _project_of(skill: Path) -> Path:
    """Return the folder of the skill's config, or else the folder where one belongs."""
    above = [skill.resolve(), *skill.resolve().parents]
    home = Path.cwd() if Path.cwd() in above else skill
    return Path(os.path.relpath(next(filter(config_files, above), home)))


def _as_collected(skill: Path, folder: Path) -> Path:
    """Return a skill's path as collection has it, which is the real one and not a hidden link."""
    is_hidden = any(part.startswith(".") and part != ".." for part in skill.parts)
    is_inside = skill.resolve().is_relative_to(folder.resolve())
    return Path(os.path.relpath(skill.resolve())) if is_hidden and is_inside else skill


def _first_eval(folder: Path, skill: Path | None) -> tuple[Path, str]:
    path, starter = folder / "evals/test_greet.py", "test_greet.py.txt"
    if skill:
        path, starter = skill / f"evals/{skill.resolve().name}.eval.yaml", "cases.yaml.txt"
    return path, files("pytest_reeval.cli").joinpath("starter", starter).read_text(encoding="utf-8")


def _config_for(harness: str) -> str:
    if harness == "fake":
        return _FAKES + _BUDGET
    return f"harness: {{kind: {harness}, model: {AGENTS[harness][0]}}}\n{_BUDGET}"


def _write(output: CommandOutput, folder: Path, wanted: Mapping[Path, str]) -> dict[str, object]:
    kept = [path for path in wanted if os.path.lexists(path)]
    created = [path for path in wanted if path not in kept]
    try:
        for path in created:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                file.write(wanted[path])
        ignored = _ignore(folder / ".gitignore")
    except OSError as error:
        message = f"cannot write {error.filename}: {error.strerror}. Choose another folder."
        raise ReevalError(Code.CANNOT_WRITE, message) from None
    for path in wanted:
        output.say(f"{'kept   ' if path in kept else 'created'} {path}")
    if ignored:
        output.say(f"ignored {', '.join(ignored)} in {folder / '.gitignore'}")
    return {"created": created, "kept": kept, "ignored": ignored}


def _ignore(path: Path) -> list[str]:
    """Add the lines that are missing, with the file's own line endings."""
    before = path.read_bytes() if path.exists() else b""
    present = {
        line.strip().strip("/") for line in before.decode("utf-8-sig", "replace").splitlines()
    }
    missing = [line for line in IGNORED if line.strip("/") not in present]
    ending = b"\r\n" if b"\r\n" in before else b"\n"
    if missing:
        lead = ending if before and not before.endswith(b"\n") else b""
        with path.open("ab") as file:
            file.write(lead + b"".join(line.encode() + ending for line in missing))
    return missing


def _next_steps(
    folder: Path, first: Path, harness: str | None, variables: Mapping[str, str]
) -> Iterator[str]:
    if folder.resolve() != Path.cwd():
        yield f"cd {shlex.quote(str(folder))}"
    if harness in AGENTS and (key := AGENTS[harness][1]) not in variables:
        yield f"add {key}=... to .env.local"
    # The eval is named by its path, so that it runs even if the project's tests cannot be imported.
    path = shlex.quote(os.path.relpath(first, folder))
    yield f"reeval doctor {path}    # check that this machine is ready"
    yield f"reeval run {path}       # run the eval"
