"""Which project an eval belongs to: the nearest config at or above its file."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pluggy
import pytest

from pytest_reeval.plan.config import Config
from pytest_reeval.plan.earlier import Earlier
from pytest_reeval.plan.locate import config_files
from pytest_reeval.plan.options import MAX_RUNS
from pytest_reeval.plan.project import Flags, Project, in_ci, read_config
from pytest_reeval.pytest_plugin.link import link_of
from pytest_reeval.pytest_plugin.options import allows_unsandboxed
from pytest_reeval.results.redaction import Redactor
from pytest_reeval.spec.declared import Origin
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.text import shown


class Projects:
    def __init__(self, config: pytest.Config) -> None:
        self.earlier: dict[Path, Earlier] = {}
        """By a project's root, the run to resume or regrade."""

        self._config = config
        self._link = link_of(config)
        self._found: dict[Path, Project | ReevalError] = {}
        self._redactors: list[Redactor] = []

    def masked(self, text: str) -> str:
        """Without the secrets of any project, also of one whose config was refused."""
        for redactor in self._redactors:
            text = redactor.text(text)
        return text

    def of(self, path: Path) -> Project:
        found = self._at(path.parent)
        if isinstance(found, ReevalError):
            raise found.with_traceback(None)
        return found

    def _at(self, folder: Path) -> Project | ReevalError:
        if named := self._config.getoption("reeval_config"):
            file = Path(os.path.normpath(self._config.invocation_params.dir / named))
            return self._load(file.parent, [file])
        for each in (folder, *folder.parents):
            sources: list[Path | pluggy.HookImpl] = [*config_files(each), *self._hooks_in(each)]
            if sources:
                return self._load(each, sources)
        return self._load(self._config.rootpath, [])

    def _hooks_in(self, folder: Path) -> list[pluggy.HookImpl]:
        def home(hook: pluggy.HookImpl) -> Path:
            file = Path(getattr(hook.plugin, "__file__", None) or "")
            return file.parent if file.name == "conftest.py" else self._config.rootpath

        return [
            h for h in self._config.hook.pytest_reeval_config.get_hookimpls() if home(h) == folder
        ]

    def _load(self, root: Path, sources: list[Path | pluggy.HookImpl]) -> Project | ReevalError:
        if root not in self._found:
            try:
                variables = self._link.variables(root)
                self._redactors.append(Redactor(variables))
                name, config = self._read(root, sources, variables)
                flags = self._flags(variables)
                if earlier := self._earlier(root, config):
                    self.earlier[root], flags = earlier, earlier.flags(flags)
                self._found[root] = Project(root, name, config, flags, variables)
            except ReevalError as error:
                self._found[root] = error
        return self._found[root]

    def _read(
        self, root: Path, sources: list[Path | pluggy.HookImpl], variables: Mapping[str, str]
    ) -> tuple[str, Config]:
        offered = {"config": self._config, "variables": variables, "ci": in_ci(variables)}
        found: dict[str, Config] = {}
        for source in sources:
            if isinstance(source, Path):
                name = self.shown(source)
                found[name] = read_config(source, name)
                continue
            name = f"pytest_reeval_config of {self.shown(root / 'conftest.py')}"
            if (data := _ask(source, name, offered)) is not None:
                found[name] = Config.from_data(data, Origin(name, root))
        if len(found) > 1:
            message = f"{' and '.join(found)} are in one folder, which can have one config."
            raise ReevalError(Code.BAD_CONFIG, f"{message} Keep one, or pass --reeval-config.")
        return next(iter(found.items()), ("reeval.yaml", Config.model_construct()))

    def _earlier(self, root: Path, config: Config) -> Earlier | None:
        resume, regrade = self._config.option.reeval_resume, self._config.option.reeval_regrade
        if resume and regrade:
            message = "--reeval-resume and --reeval-regrade cannot go together. Pass one of them."
            raise ReevalError(Code.INVALID_OPTION, message)
        return self._link.earlier(root, config.history.dir) if resume or regrade else None

    def shown(self, path: Path) -> str:
        return shown(path, self._config.invocation_params.dir)

    def _flags(self, variables: Mapping[str, str]) -> Flags:
        option = self._config.option
        flags: dict[str, Any] = {
            "profile": option.reeval_profile,
            "tags": tuple(option.reeval_tag or ()),
            "filters": tuple(option.reeval_filter or ()),
            "model": option.reeval_model,
            "judge_model": option.reeval_judge_model,
            "base_url": option.reeval_base_url,
            "baseline": _baseline(option.reeval_baseline),
            "min_delta": _min_delta(option.reeval_min_delta, option.reeval_baseline),
            "dry_run": option.reeval_dry_run,
            "force": option.reeval_force,
            "early_stop": option.reeval_early_stop,
            "record": option.reeval_record,
            "allow_unsandboxed": allows_unsandboxed(self._config),
            "runs": _number("--reeval-runs", option.reeval_runs, int, MAX_RUNS),
            "usd": _number("--reeval-budget-usd", option.reeval_budget_usd, float, 10**9),
            "concurrency": _number("--reeval-concurrency", option.reeval_concurrency, int, 10**4)
            or _number("REEVAL_CONCURRENCY", variables.get("REEVAL_CONCURRENCY"), int, 10**4),
        }
        return Flags(**flags)


def _ask(hook: pluggy.HookImpl, name: str, offered: Mapping[str, object]) -> object:
    if inspect.iscoroutinefunction(hook.function):
        raise ReevalError(Code.BAD_CONFIG, f"{name} is async. Declare it with a plain def.")
    try:
        return hook.function(*(offered[arg] for arg in hook.argnames))
    except ReevalError:
        raise
    except Exception as error:
        # pytest's traceback would show the hook's arguments, which hold every secret.
        _, frame, *_ = traceback.extract_tb(error.__traceback__)
        message = f"{name} raised {type(error).__name__} at line {frame.lineno}: {error}"
        raise ReevalError(Code.BAD_CONFIG, message) from None


def _baseline(text: str | None) -> str | None:
    if text not in (None, "none", "previous"):
        message = f'--reeval-baseline must be none or previous (got "{text}")'
        raise ReevalError(Code.INVALID_OPTION, message)
    return text


def _min_delta(text: str | None, baseline: str | None) -> float | None:
    if text is None:
        return None
    if not baseline:
        message = "--reeval-min-delta has no baseline. Add --reeval-baseline=none or previous."
        raise ReevalError(Code.INVALID_OPTION, message)
    with suppress(ValueError):
        if -1 <= (fraction := float(text)) <= 1:
            return fraction
    requirement = "a fraction between -1 and 1, such as 0.1 for ten points"
    raise ReevalError(
        Code.INVALID_OPTION, f'--reeval-min-delta must be {requirement} (got "{text}")'
    )


def _number(name: str, text: str | None, kind: type[int | float], most: int) -> float | None:
    if text is None:
        return None
    with suppress(ValueError):
        if 0 < (number := kind(text)) <= most:
            return number
    what = "a whole number of at least 1" if kind is int else "a number above 0"
    shown = text if text.replace(".", "").lstrip("-").isdigit() else f'"{text}"'
    limit = f" and at most {most:,}" if text.isdigit() and int(text) > most else ""
    raise ReevalError(Code.INVALID_OPTION, f"{name} must be {what}{limit} (got {shown})")
