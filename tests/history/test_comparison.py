import random

import pytest

from pytest_reeval.history.comparison import compare
from pytest_reeval.history.comparison_text import as_markdown
from pytest_reeval.results.record import Judgement


@pytest.mark.parametrize(
    ("before", "after", "options", "status", "verdict"),
    [
        ("...", "...", {}, "same", "pass"),
        ("...", "..F", {}, "regressed", "fail"),
        ("...", "MMM", {}, "regressed", "fail"),
        ("..F", "...", {}, "fixed", "pass"),
        ("..F", "FFF", {}, "same", "pass"),
        ("...", "..E", {}, "same", "pass"),
        ("...", "EEE", {}, "infra error", "infra error"),
        ("EEE", "...", {}, "can't compare", "nothing compared"),
        ("EEE", "..F", {}, "can't compare", "fail"),
        ("...", ".bb", {}, "can't compare", "nothing compared"),
        ("...", "Fbb", {}, "regressed", "fail"),
        ("...", "...", {"partial": True}, "can't compare", "nothing compared"),
        ("...", "FFF", {"gate": "none"}, "not gated", "nothing compared"),
        ("FFF", "FF.", {"gate": "must_fail"}, "regressed", "fail"),
        ("." * 10, "." * 7 + "F" * 3, {"rate": 0.7}, "same", "pass"),
        ("." * 10, "." * 6 + "F" * 4, {"rate": 0.7}, "regressed", "fail"),
        ("." * 30, "." * 21 + "F" * 9, {"rate": 0.5}, "regressed", "fail"),
        ("." * 15 + "F" * 15, "F" * 30, {"rate": 0.9}, "regressed", "fail"),
        ("." * 21 + "F" * 9, "." * 30, {"rate": 0.5}, "same", "pass"),
    ],
)
def test_one_cell(make_run, case, before, after, options, status, verdict):
    found = compare(make_run(case("a", before, **options)), make_run(case("a", after, **options)))
    assert ([change.status for change in found.changes], found.verdict) == ([status], verdict)


@pytest.mark.parametrize(("marks", "verdict"), [(".", "nothing compared"), ("F", "fail")])
def test_new_and_removed(make_run, case, marks, verdict):
    found = compare(make_run(case("old", ".")), make_run(case("new", marks)))
    assert [change.status for change in found.changes] == ["new", "removed"]
    assert found.verdict == verdict


def test_small_drops_add_up_over_cases(make_run, case):
    def run(marks):
        cases = [case(f"a[{n}]", marks, rate=0.5) for n in range(10)]
        return make_run(*cases, case("a[steady]", "." * 10, rate=0.5))

    changes = compare(run("." * 10), run("." * 8 + "FF")).changes
    assert [change.status for change in changes] == ["regressed"] * 10 + ["same"]
    assert "over its 11 cases" in changes[0].reason


def test_noise_alone_rarely_fails_a_large_suite(make_run, case):
    rng = random.Random(0)

    def run():
        marks = ("".join(rng.choices(".F", [7, 3], k=20)) for _ in range(20))
        return make_run(*(case(f"a{n}", each, rate=0.1) for n, each in enumerate(marks)))

    runs = [run() for _ in range(10)]
    verdicts = [compare(a, b).verdict for a in runs for b in runs if a is not b]
    assert verdicts.count("fail") <= 0.05 * len(verdicts)


def test_it_names_the_parts_that_both_runs_know(make_run, case):
    before = {"agentVersion": "1.0", "image": "a" * 64, "eval": "same", "judge": "j"}
    after = {"agentVersion": "1.1", "image": "b" * 64, "eval": "same", "harness": "h"}
    found = compare(*(make_run(case("a", ".", fingerprint=parts)) for parts in (before, after)))
    assert "| changed: CLI version (1.0 -> 1.1), image |" in as_markdown(found)


def test_a_flip_under_another_judge_is_no_fix(make_run, case):
    old, new = (make_run(case("a", mark, fingerprint={"judge": mark})) for mark in "F.")
    assert compare(old, new).changes[0].status == "fixed", "as no judge was asked"
    next(new.attempts).judgements = [Judgement.model_construct()]
    assert compare(old, new).changes[0].reason == "the judge changed"
    assert (compare(old, new).verdict, compare(new, old).verdict) == ("nothing compared", "fail")


def test_markdown_is_escaped_and_fits_a_comment(make_run, case):
    def run(mark):
        return make_run(*(case(f"<b>|{n}{'x' * 200}", mark) for n in range(400)))

    markdown = as_markdown(compare(run("."), run("F")))
    assert r"\<b>\|0x" in markdown
    assert len(markdown) < 65_536
    assert markdown.endswith("more.")


@pytest.mark.parametrize(
    ("name", "marks", "status", "code", "codes"),
    [
        ("a", ".", "complete", 0, []),
        ("a", "F", "complete", 1, []),
        ("a", "E", "complete", 3, []),
        ("b", ".", "complete", 2, ["NOTHING_COMPARED"]),
        ("a", ".", "budget", 2, ["RUN_INCOMPLETE"] * 2),
    ],
)
def test_exit_codes(save, case, reeval, name, marks, status, code, codes):
    base, _ = save(case("a", ".")), save(case(name, marks), status=status)
    said = reeval("compare", base, "--fail-on-regression", "--json")
    assert (said.code, said.codes) == (code, codes)
    assert len(said.data["changes"]) >= 1
    assert reeval("compare", base).code == 0


def test_a_run_is_not_compared_with_itself(save, case, reeval):
    assert reeval("compare", save(case("a", "F")), "--json").codes == ["NOTHING_COMPARED"]
