import random

import pytest

from pytest_reeval.results.gates import late_rulings

NOT_WORSE = {"kind": "none", "not_worse": True}
MIN_LIFT = {"kind": "none", "min_lift": 0.3}
RATE = {"kind": "pass_rate", "pass_rate": 0.6}


@pytest.mark.parametrize(
    ("arms", "gate", "outcome"),
    [
        (["..F"], {}, "fail"),
        (["..E"], {}, "pass"),
        (["EE"], {}, "infra_error"),
        (["FFF", "..."], {}, "pass"),
        (["...FF"], RATE, "pass"),
        (["..FFF"], RATE, "fail"),
        (["..FEE"], RATE, "pass"),
        (["....M"], RATE, "fail"),
        (["FFbbb"], RATE, "pass"),
        ([".....", "..FFF"], NOT_WORSE, "pass"),
        ([".....", "FFFFF"], NOT_WORSE, "fail"),
        ([".....", "FFFFM"], {"kind": "none"}, "fail"),
        (["FFFFF", "....."], MIN_LIFT, "pass"),
        (["FFFF.", "....."], MIN_LIFT, "fail"),
        (["FFFFF", "..EEE"], MIN_LIFT, "pass"),
        (["FF"], {"kind": "must_fail"}, "pass"),
        (["F."], {"kind": "must_fail"}, "fail"),
        (["M"], {"kind": "must_fail"}, "fail"),
    ],
)
def test_gates(case, scored, arms, gate, outcome):
    assert scored(case(*arms, **gate)).evals[0].outcome == outcome


def test_a_gate_that_lost_its_attempts_says_that_it_decided_nothing(case, scored):
    run = scored(case(".....", "FFsss", **NOT_WORSE))
    assert run.evals[0].cells[1].flags == ["too few attempts count to gate on the lift"]


def test_only_verdicts_on_the_agent_are_in_a_rate(case, scored):
    run = scored(case("...FEMs"))
    (cell,) = run.evals[0].cells
    assert (cell.counted, cell.pass_rate, cell.pass_all_k) == (4, 0.75, 0.25)
    assert run.summary.model_dump(exclude={"evals"}) == {
        "attempts": 7,
        "pass": 3,
        "fail": 2,
        "infraError": 1,
        "skipped": 1,
        "costUsd": None,
    }


def test_the_lift_is_in_points_and_its_verdict_is_corrected_for_the_variants(case, scored):
    alone = scored(case("FFFF", "....")).evals[0].cells[1].lift
    assert (alone.points, round(alone.interval.lo), alone.verdict) == (100, 31, "helped")
    assert scored(case("FFFF", "....", "FFFF")).evals[0].cells[1].lift.verdict == "can't tell yet"


def test_cases_decide_together_what_none_could_alone(case, scored):
    run = scored(*(case(".", "F", of=str(n), **NOT_WORSE) for n in range(6)))
    (family,) = run.families
    assert (family.cells[1].lift.verdict, family.outcome) == ("made it worse", "fail")
    assert {each.cells[1].lift.verdict for each in run.evals} == {"can't tell yet"}
    assert sum(bool(ruling.failure) for ruling in late_rulings(run.evals)) == 1


def test_the_same_attempt_carries_a_failed_gate_however_they_finish(case, scored):
    carriers = set()
    for seed in range(10):
        found = case("F.FF.", **RATE)
        random.Random(seed).shuffle(found.attempts)
        carriers |= {r.attempt.n for r in late_rulings(scored(found).evals) if r.failure}
    assert carriers == {4}


def test_a_small_gap_over_many_runs_tells_the_arms_apart(case, scored):
    def kind(times):
        lift = scored(case("...FF" * times, "....." * times)).evals[0].cells[1].lift
        return lift.checks[0].kind

    assert (kind(1), kind(10)) == ("mixed", "discriminates")


def test_flags(case, scored):
    def flags(variant, **had):
        control = {"offered": ["skill old"]}
        return scored(case("..", variant, each=(control, had))).evals[0].cells[1].flags

    offered = ["skill old", "skill new", "mcp docs"]
    assert flags("..", offered=offered, used=offered[1:]) == []
    assert "mcp docs was never used" in flags("..", offered=offered, used=["skill new"])[0]
    assert "lost 1 attempt to infra errors and its control 0" in flags(".E")[0]
