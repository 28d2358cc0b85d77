"""The flags that put another model, or another address, in place of the declared one."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.harness.base import Harness
from pytest_reeval.plan.options import EvalOptions
from pytest_reeval.plan.project import Flags
from pytest_reeval.spec.declared import Declared, Origin

if TYPE_CHECKING:
    from pytest_reeval.plan.cells import CellPlan

D = TypeVar("D", bound=Declared)


def overridden(options: EvalOptions, flags: Flags) -> EvalOptions:
    if flags.model is None and flags.judge_model is None and flags.base_url is None:
        return options
    harnesses = [
        _with(
            _with(each, "--reeval-model", model=flags.model),
            "--reeval-base-url",
            base_url=flags.base_url,
        )
        for each in options.harness
    ]
    judge = options.judge
    # An eval that sets its judge's model to None has said that it asks no judge.
    if flags.judge_model is not None and (judge.model or "model" not in judge.model_fields_set):
        judge = _with(judge, "--reeval-judge-model", model=flags.judge_model)
        judge = _with(judge, "--reeval-base-url", base_url=flags.base_url)
    # Those that differed only in their model are now one.
    distinct = tuple({each.name: each for each in harnesses}.values())
    return options.model_copy(update={"harness": distinct, "judge": judge})


def plain_model(name: str) -> Harness:
    """What runs an eval that has no harness, under --reeval-model."""
    from pytest_reeval.harness.custom.model import ModelHarness

    return ModelHarness.from_data({"model": name}, Origin("--reeval-model", Path.cwd()))


def refuse_unread(flags: Flags, cells: Collection[CellPlan]) -> None:
    def is_read(field: str) -> bool:
        return any(field in type(cell.harness).model_fields for cell in cells)

    is_judged = flags.judge_model and any(
        cell.options.judge.model == flags.judge_model for cell in cells
    )
    agents = ", ".join(dict.fromkeys(cell.harness.name for cell in cells))
    for flag, is_unread, why in (
        ("model", flags.model is not None and not is_read("model"), f"{agents} calls no model"),
        (
            "judge-model",
            flags.judge_model is not None and not is_judged,
            "no selected case has a judge",
        ),
        (
            "base-url",
            flags.base_url is not None and not (is_read("base_url") or is_judged),
            f"{agents} calls no model",
        ),
    ):
        if is_unread and cells:
            message = f"nothing reads --reeval-{flag}, as {why}. Drop it."
            raise ReevalError(Code.INVALID_OPTION, message)


def _with(declared: D, flag: str, **given: str | None) -> D:
    if None in given.values() or not given.keys() <= type(declared).model_fields.keys():
        return declared
    stated = {name: getattr(declared, name) for name in declared.model_fields_set}
    return declared.from_data(stated | given, Origin(flag, Path.cwd()))
