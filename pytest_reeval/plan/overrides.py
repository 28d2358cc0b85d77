"""The flags that put another model, or another address, in place of the declared one."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.harness.base import Harness
from pytest_reeval.plan.options import EvalOptions
from pytest_reeval.plan.project import Flags
from pytest_reeval.spec.declared import Declared, Origin
from pytest_reeval.spec.gateways import CustomHeaders
from pytest_reeval.spec.models import ModelAccess

D = TypeVar("D", bound=Declared)


def overridden(options: EvalOptions, flags: Flags) -> EvalOptions:
    if flags.model is None and flags.judge_model is None and flags.base_url is None:
        return options
    harnesses = [_with(each, "model", flags.model, "--reeval-model") for each in options.harness]
    harnesses = [_with(each, "base_url", flags.base_url, "--reeval-base-url") for each in harnesses]
    judge = options.judge
    # An eval that sets its judge's model to None has said that it asks no judge.
    if flags.judge_model is not None and (judge.model or "model" not in judge.model_fields_set):
        judge = _with(judge, "model", flags.judge_model, "--reeval-judge-model")
        judge = _with(judge, "base_url", flags.base_url, "--reeval-base-url")
    # Harnesses that differed only in their model are now the same.
    distinct = tuple({each.name: each for each in harnesses}.values())
    return options.model_copy(update={"harness": distinct, "judge": judge})


def plain_model(name: str) -> Harness:
    """Return the harness that --reeval-model gives to an eval that has none."""
    from pytest_reeval.harness.custom.model import ModelHarness

    return ModelHarness.from_data({"model": name}, Origin("--reeval-model", Path.cwd()))


def _with(declared: D, field: str, value: str | None, flag: str) -> D:
    """Return a copy with a flag's value, if the flag was given and the field exists."""
    if value is None or field not in type(declared).model_fields:
        return declared
    if field == "base_url" and isinstance(declared, Harness) and declared.login_variable:
        raise ReevalError(
            Code.INVALID_OPTION,
            f"{flag} would send {declared.login_variable}, the login of {declared.name}, to "
            "another host. If that host may have the token, set base_url beside login.",
        )
    stated = {name: getattr(declared, name) for name in declared.model_fields_set}
    changed = declared.from_data(stated | {field: value}, Origin(flag, Path.cwd()))
    if isinstance(declared, ModelAccess) and not declared.credentials_suit(changed):
        return changed.model_copy(update={"key": None, "headers": CustomHeaders()})
    return changed
