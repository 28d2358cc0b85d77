import random

import pytest

from pytest_reeval.results.gates import attempts_behind_failed_gates
from pytest_reeval.results.statistics.rates import Tally
from pytest_reeval.results.statistics.suite import worse_among
from pytest_reeval.results.summary import closing_remarks


@pytest.fixture
def suite(case, scored):
    def suite(*compares, **fields):
        gate = {"kind": "none", "not_worse": True}
        evals = [case(*arms, name=f"t.py::test_{n}", **gate) for n, arms in enumerate(compares)]
        return scored(*evals, **fields)

    return suite


def failures(run):
    return {case.id: c.gate_failure for case in run.evals for c in case.cells if c.gate_failure}


def test_evals_that_always_pass_do_not_hide_one_that_broke(suite):
    run = suite((".....", "FFFFF"), *[(".....", ".....")] * 200)

    assert list(failures(run)) == ["t.py::test_0"]


def test_among_many_noisy_evals_it_is_only_a_suspect(suite):
    noisy = [("..FFF", "...FF"), ("...FF", "..FFF")] * 25
    run = suite((".....", "FFFFF"), *noisy, profile="pr")
    (suspect,) = closing_remarks(run)

    assert failures(run) == {}
    assert suspect.text.startswith("suspect: t.py::test_0 looks worse on agent / house. Among 51 ")
    assert suspect.details[0].text.endswith(" --reeval-profile=pr --reeval-runs=10")


def test_a_small_loss_everywhere_fails_the_run_once(suite):
    run = suite(("....F", "..FFF"), *[("....F", "...FF")] * 19)

    assert list(failures(run)) == ["t.py::test_0"]
    assert "20 variants together made it worse by 21 points" in failures(run)["t.py::test_0"]
    assert len(list(attempts_behind_failed_gates(run))) == 200


def test_a_pooled_loss_that_doubt_could_explain_is_undecided(suite):
    run = suite(*[("....F", "...?F")] * 20)

    assert (failures(run), {case.outcome for case in run.evals}) == ({}, {"infra_error"})


def test_early_stop_goes_on_until_a_loss_can_fail_the_gate(suite):
    broken, sound = ("." * 20, "F" * 20), ("." * 20, "." * 20)
    alone, among = (suite(broken, *[sound] * n, early_stop=True) for n in (0, 9))

    assert [run.evals[0].cells[1].lift.variant.counted for run in (alone, among)] == [8, 12]
    assert list(failures(among)) == ["t.py::test_0"]


def test_identical_arms_are_named_within_the_level():
    chance = random.Random(0)

    def arm():
        return Tally(sum(chance.random() < 0.5 for _ in range(5)), 5)

    runs = [worse_among([[(arm(), arm())] for _ in range(20)], 0.025) for _ in range(1000)]

    assert 0 < sum(map(bool, runs)) <= 25
