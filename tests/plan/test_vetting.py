import pytest

from pytest_reeval import command_harness
from pytest_reeval.plan.slots import EvalPlan
from pytest_reeval.plan.vetting import vet
from pytest_reeval.spec.errors import ReevalError


def test_an_agent_without_a_sandbox_is_refused_or_else_noted(plan):
    def vetted(**flags):
        found = plan({"harness": command_harness("true")}, **flags)
        case = EvalPlan(plan.project, "test_e", None, found, (), plan.project.root, frozenset())
        return vet(plan.project, list(case.slots()))

    with pytest.raises(ReevalError, match="--reeval-allow-unsandboxed"):
        vetted()
    assert vetted(allow_unsandboxed=True) == ["command runs on this machine, with no isolation"]
