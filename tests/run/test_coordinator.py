"""Gates, early stop and questions, as pytest reports them."""

import pytest

ARMS = """
a, b, d = Environment("a"), Environment("b", files={"x": ""}), Environment("d", files={"y": ""})

def compare(**options):
    return pytest.mark.compare(baseline=a, **{"variants": [b]} | options)

def is_control(c):
    return c.cell.role == "control"
"""

GATES = (
    ARMS
    + """
pytestmark = pytest.mark.reeval(runs=4)

@compare()
async def test_variants(c): assert not is_control(c)

@compare(gate="all")
async def test_all(c): assert not is_control(c) or c.n > 1

@compare(gate="none")
async def test_none(c): assert not c.n

@compare(gate="not_worse")
async def test_noise(c): assert is_control(c) or c.n > 1

@compare(gate="not_worse")
async def test_worse(c): assert is_control(c)

@compare(min_lift=0.2)
async def test_no_lift(c): assert c.n

@pytest.mark.reeval(gate={"pass_rate": 0.75})
async def test_rate_met(c): assert c.n > 1

@pytest.mark.reeval(gate={"pass_rate": 0.75})
async def test_rate_missed(c):
    await asyncio.sleep(0.2 if c.n == 1 else 0)
    assert c.n > 2
"""
)


def reported(result):
    """What JUnit says of each item that did not simply pass."""
    return {
        case.get("name"): f"{said.tag}: {said.get('message').splitlines()[0]}"
        for case in result.junit.iter("testcase")
        for said in case
        if said.tag in ("failure", "error", "skipped")
    }


def summary(result):
    return result.out.partition("= reeval =")[2].partition(".reeval/runs")[0]


def test_each_gate(shared_run):
    result = shared_run(GATES)
    said = reported(result)

    assert result.code == 1
    assert {name for name, text in said.items() if text.startswith("failure")} == {
        "test_all[fake-a-run1]",
        "test_worse[fake-b-run4]",
        "test_no_lift[fake-b-run4]",
        "test_rate_missed[fake-run1]",
        "test_rate_missed[fake-run2]",
    }
    assert "gate failed: fake / b made it worse by 100 points" in said["test_worse[fake-b-run4]"]
    assert "below its min_lift of +20" in said["test_no_lift[fake-b-run4]"]
    assert said["test_variants[fake-a-run1]"] == "skipped: the control is not gated"
    assert said["test_rate_met[fake-run1]"] == "skipped: a miss within the pass_rate of 0.75"
    assert {a["outcome"] for a in result.attempts if "test_no_lift" in a["id"]} == {"pass"}


def test_xdist_reports_the_same(shared_run):
    alone, shared = shared_run(GATES), shared_run(GATES, "-n2")

    assert "made it worse" in summary(alone)
    assert summary(shared) == summary(alone)
    assert reported(shared) == reported(alone)
    assert (shared.code, shared.outcomes) == (alone.code, alone.outcomes)


@pytest.mark.parametrize("processes", ["-n0", "-n2"])
def test_last_failed_reruns_all_that_a_gate_was_measured_on(project, processes):
    project.evals(GATES)
    project.run("-k", "test_worse or test_noise", processes)

    again = project.run("--lf", processes)

    assert again.code == 1
    assert [len(each["attempts"]) for each in again.record["evals"]] == [8]
    assert "made it worse" in again.out


def test_a_part_of_a_compare_gets_no_lift_and_no_gate_on_one(project):
    project.evals(GATES)
    picked = (
        "(test_worse and fake-b) or (test_noise and not run1) or (test_variants and fake-a-run1) "
        "or (test_rate_met and run1)"
    )

    result = project.run("-k", picked)

    assert all(cell["lift"] is None and not cell["gateFailure"] for cell in result.cells)
    assert result.outcomes == {"failed": 5, "passed": 6, "xfailed": 1, "deselected": 44}
    for reason in ("its control was not", "only some of the runs were", "no variant was"):
        assert f": {reason} selected" in result.out


@pytest.mark.parametrize("processes", ["--reeval-concurrency=2", "-n2"])
def test_early_stop_ends_each_variant_once_it_is_decided(project, processes):
    project.evals(
        ARMS
        + """
@pytest.mark.reeval(runs=30)
@compare()
async def test_clear(c): assert not is_control(c)

@pytest.mark.reeval(runs=16)
@compare(variants=[b, d], gate="none")
async def test_one_of_two(c): assert c.cell.environment is b
"""
    )

    result = project.run("--reeval-early-stop", processes)

    assert (result.code, result.record["status"]) == (0, "complete")
    control, clear, needed_control, helped, same = result.cells
    assert (clear["lift"]["verdict"], clear["lift"]["variant"]["counted"]) == ("helped", 8)
    assert control["skipped"] and clear["skipped"]  # noqa: PT018
    assert (helped["lift"]["verdict"], same["lift"]["verdict"]) == ("helped", "can't tell yet")
    assert needed_control["skipped"] == same["skipped"] == 0


@pytest.mark.parametrize("processes", ["-n0", "-n2"])
def test_max_concurrent_holds_for_the_whole_run(project, processes):
    project.evals("""
        import os

        @pytest.mark.reeval(runs=4, harness=fake_harness(max_concurrent=1))
        async def test_e(c):
            os.mkdir("taken")
            await asyncio.sleep(0.1)
            os.rmdir("taken")
            assert c.n
    """)

    assert project.run(processes).outcomes == {"passed": 4}


@pytest.mark.parametrize("processes", ["-n0", "-n2"])
def test_questions_are_answered_and_change_no_outcome(project, processes):
    project.config("""
        sandbox: {kind: fake}
        harness: {kind: fake, script: [[{exec: "if test -f x; then echo tidy > y; fi"}]]}
        analysis: {model: {kind: fake-analysis, vote: tidy}}
    """)
    project.evals(
        ARMS
        + """
@pytest.mark.reeval(runs=3, questions=[
    {"question": "Style?", "choices": ["messy", "tidy"]},
    {"question": "Which is better?", "across": "environment"},
    {"question": "Pretty?", "artifacts": ["missing"]},
])
@compare()
async def test_e(c):
    await c.send("x")
    assert not (is_control(c) and c.n == 1)
"""
    )

    result = project.run(processes)

    assert result.code == 0
    each, pairs, failed = result.record["evals"][0]["answers"]
    assert [reply["answer"] for reply in each["replies"]] == ["tidy"] * 6
    assert [reply["answer"] for reply in pairs["replies"]] == ["b", "b"]
    assert '"missing"' in failed["error"]
    assert "asked: Which is better?\n    a vs b: b (x2)" in result.out


def test_a_question_with_no_model_stops_the_run_before_it_starts(project):
    project.evals("@pytest.mark.reeval(questions=['Why?'])\nasync def test_e(c): assert c.n")

    result = project.run()

    assert (result.code, result.record) == (2, None)
    assert "needs a language model" in result.out


SLOW_DISK = """
import signal, threading, time
from pytest_reeval.results.store import Store

def save_slowly(*args, save=Store.save_attempt):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.3)
    save(*args)

Store.save_attempt = save_slowly
"""


@pytest.mark.parametrize("processes", ["-n0", "-n1"])
def test_an_attempt_that_is_being_saved_at_ctrl_c_is_recorded_and_reported(project, processes):
    project.write("conftest.py", SLOW_DISK)
    project.evals("async def test_e(c):\n    assert 1")

    result = project.run(processes)

    assert (result.code, [attempt["outcome"] for attempt in result.attempts]) == (130, ["pass"])
    assert result.outcomes == {"passed": 1}
