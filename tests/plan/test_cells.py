import pytest

from pytest_reeval import Environment, claude_code, fake_harness, fake_sandbox, git
from pytest_reeval.common.errors import Exit, ReevalError

A, B = Environment("a", files={"a": "1"}), Environment("b", files={"b": "1"})
AB = {"baseline": A, "variants": [B]}
REAL = claude_code(model="claude-sonnet-4-5")


def keys(plan):
    return [cell.key.removesuffix("/fake") for cell in plan.cells]


PROVEN = {
    "harness": REAL,
    "runs": 5,
    "compare": AB | {"gate": "not_worse"},
    "profiles": {
        "oracle": {"harness": fake_harness()},
        "canary": {"harness": [fake_harness()] * 2},
    },
}


def test_only_the_named_harnesses_get_the_variants(plan):
    both = [fake_harness(id="one"), fake_harness(id="two")]
    found = plan({"harness": both, "compare": AB | {"harness": both[1]}})
    assert keys(found) == ["one/a", "two/a", "two/b"]


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"repeat": 3}, 'unknown option "repeat" in test_e. Did you mean "runs"?'),
        ({"budget": {}}, "set it in the config or in a profile"),
        ({"judge": {"threshold": 2}}, "judge.threshold in test_e must be between 0 and 1 (got 2)"),
        ({"sandbox": [fake_sandbox()]}, "takes one sandbox, not a list"),
        ({"sandbox": fake_sandbox}, "sandbox in test_e was never called. Write fake_sandbox(...)"),
        ({"harness": A}, "must be a mapping or a Harness (got Environment(...))"),
        ({"harness": []}, "must not be empty"),
        ({"harness": [fake_harness()] * 2}, 'has two named "fake"'),
        ({"environment": [A, B]}, "To compare several, use compare("),
        ({"gate": "not_worse"}, "belongs in the compare marker"),
        ({"gate": {"pass_rate": 80}}, "must be above 0 and at most 1 (got 80)"),
        ({"compare": AB, "environment": A}, "environment and compare.baseline cannot both be set"),
        ({"compare": {}}, "variants in test_e is missing"),
        ({"compare": AB | {"baseline": "a"}}, 'must be an Environment (got "a")'),
        ({"compare": AB | {"variants": []}}, "must not be empty"),
        ({"compare": AB | {"variants": [A]}}, 'a variant named "a", like its control'),
        ({"compare": AB | {"variants": [B, B]}}, 'two variants named "b"'),
        ({"compare": {"variants": Environment("baseline")}}, "like its control"),
        ({"compare": AB | {"strategy": "x"}}, "Environment.extend"),
        ({"compare": AB | {"min_lift": 10}}, "such as 0.1 for ten points"),
        ({"compare": AB | {"harness": "other"}}, "which the eval does not run"),
        (
            {
                "environment": Environment("base", workspace=git(".")),
                "compare": {"variants": Environment("head", workspace=git("."))},
            },
            "runs base and head on the same tree",
        ),
        ({"questions": [{"question": "Q", "across": "harness"}]}, "there are no pairs"),
        ({"questions": [{"question": "Q", "across": "environment"}]}, "Add a compare"),
    ],
)
def test_what_is_refused(plan, options, told):
    with pytest.raises(ReevalError) as caught:
        plan(options)
    assert told in caught.value.message
    assert "\n" not in caught.value.message
    assert caught.value.code.exit is Exit.USAGE


def test_a_question_that_a_limit_leaves_no_pairs_for_is_dropped_with_a_note(plan):
    options = {"compare": AB, "questions": [{"question": "Q", "across": "environment"}]}
    found = plan(options, config="profiles: {p: {limit: {compare: false}}}", profile="p")
    assert not found.questions
    assert "no pairs" in found.notes[0]


@pytest.mark.parametrize(
    ("profile", "agents"),
    [
        ("oracle", {"oracle": "all"}),
        ("canary", {"canary1": "must_fail", "canary2": "must_fail"}),
        (
            "validate",
            {"oracle": "all"} | dict.fromkeys(["canary1", "canary2", "idle"], "must_fail"),
        ),
    ],
)
def test_a_proof_runs_each_arm_once_with_no_real_agent(plan, profile, agents):
    found = plan(PROVEN, profile=profile, runs=3)
    assert keys(found) == [f"{agent}/{arm}" for agent in agents for arm in "ab"]
    assert {cell.harness.name: cell.gate.kind for cell in found.cells} == agents
    assert {(c.options.runs, c.gate.on_lift, c.harness.real) for c in found.cells} == {
        (1, False, False)
    }


def test_an_eval_with_no_oracle_is_skipped(plan):
    assert 'no profile("oracle"' in plan({"harness": REAL}, profile="oracle").skip.reason


def test_a_real_oracle_is_refused(plan):
    with pytest.raises(ReevalError, match="never calls a real agent"):
        plan({"profiles": {"oracle": {"harness": REAL}}}, profile="oracle")


def test_an_oracle_and_a_canary_need_different_names(plan):
    same = {"harness": fake_harness(id="x")}
    with pytest.raises(ReevalError, match='are named "x"'):
        plan({"profiles": {"oracle": same, "canary": same}}, profile="validate")
