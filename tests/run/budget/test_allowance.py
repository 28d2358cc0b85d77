"""A resume keeps the run's limits, and the command that is printed for it works."""

import json
import re
import shlex
import sys

import pytest

from .test_spending import prepare, provider  # noqa: F401

REEVAL = "-I", "-c", "from pytest_reeval.cli.main import main; raise SystemExit(main())"
REPLY = 0.375


def said(result):
    return " ".join(result.out.split())


def run_what_was_printed(project, result, *more):
    (command,) = re.findall(r"^[\w ]+: reeval (run --resume .*)$", result.out, re.MULTILINE)
    ran = project.pytester.run(sys.executable, *REEVAL, *shlex.split(command), *more)
    (path,) = project.root.glob("**/.reeval/runs/*.json")
    return type(result)(
        int(ran.ret), "\n".join(ran.outlines), {}, json.loads(path.read_bytes()), None
    )


@pytest.mark.parametrize("processes", ["-n0", "-n2"])
def test_each_resume_may_spend_as_much_again(project, provider, prepare, processes):  # noqa: F811
    first = project.run(*prepare(10), "--reeval-budget-usd=1", processes)
    spent = first.record["summary"]["costUsd"]

    second = run_what_was_printed(project, first)

    more = second.record["summary"]["costUsd"] - spent
    assert (second.code, second.record["status"], REPLY <= more <= 1) == (1, "budget", True)
    assert f"which has spent ${spent:.2f}. It may spend $1.00 more" in said(second)
    assert f"This resume spent ${more:.2f} of the $1.00 allowed" in said(second)
    last = run_what_was_printed(project, second, "--budget-usd=9")
    assert (last.code, last.record["resumeFlags"]["budget-usd"]) == (0, 9)
    assert last.record["summary"]["costUsd"] == pytest.approx(sum(provider.written) * 75e-6)


def test_a_budget_for_one_attempt_finishes_one_on_each_resume(project, provider, prepare):  # noqa: F811
    provider.steps, flags = 1, prepare(3)
    result = project.run(*flags, "--reeval-budget-usd=1")

    for _ in range(3 - result.record["summary"]["pass"]):
        assert not result.record["shortfall"]
        result = project.resume(*flags)

    assert result.code == 0


def test_attempts_that_shared_too_little_are_soon_told_so(project, provider, prepare):  # noqa: F811
    provider.steps, flags = 9, prepare(10)

    first = project.run(*flags, "--reeval-budget-usd=1")
    result = first if first.record["shortfall"] else project.resume(*flags)

    assert result.record["shortfall"]["needed"] > 10 * REPLY


@pytest.mark.parametrize("usd", [0.01, 1])
def test_a_budget_that_buys_nothing_says_what_to_allow(project, provider, prepare, usd):  # noqa: F811
    provider.steps = 3 * (usd == 1)
    provider.output = 5000 if usd == 1 else 100
    first = project.run(*prepare(2), "--reeval-concurrency=1", f"--reeval-budget-usd={usd}")
    asked = len(provider.written)

    second = run_what_was_printed(project, first)

    assert (second.code, len(provider.written)) == (1, asked)
    for result in (first, second):
        assert "To finish it" not in result.out
        assert "A resume cannot finish an attempt with so little" in said(result)
    advice = re.search(r"add (--budget-usd=[\d.]+) to", said(second))[1]
    last = run_what_was_printed(project, second, advice)
    assert (last.code, last.record["shortfall"]) == (0, None)


def test_a_cap_in_tokens_that_buys_nothing_says_what_to_set(project, prepare):  # noqa: F811
    flags, config = prepare(2), project.root / "reeval.yaml"
    text = config.read_text()
    config.write_text(f"{text}\nbudget: {{tokens: 100}}")

    tokens = re.search(r"set budget.tokens to (\d+)", said(project.run(*flags)))[1]

    config.write_text(f"{text}\nbudget: {{tokens: {tokens}}}")
    assert project.resume(*flags).record["summary"]["pass"] >= 1


def test_the_cap_of_an_earlier_release_is_read_from_its_reason(project, prepare):  # noqa: F811
    flags = prepare(10)
    record = project.run(*flags, "--reeval-budget-usd=1").record
    del record["resumeFlags"]
    for attempt in filter(lambda attempt: attempt["skip"], record["evals"][0]["attempts"]):
        attempt["skip"]["reason"] = (
            "budget.usd is $1.00, $0.75 is spent, and the next model request could take up to "
            "$0.61. Raise the budget to finish the run."
        )
    project.records()[0].write_text(json.dumps(record))

    result = project.resume(*flags)

    assert (result.code, result.record["resumeFlags"]["budget-usd"]) == (1, 1)


STOPS = """
import os
import beside

@pytest.mark.reeval(runs=4)
async def test_e(c, request):
    c.observe("flavour", request.config.getoption("--flavour"))
    c.observe("at once", len(os.listdir("running")))
    os.mkdir(mine := f"running/{c.n}")
    await asyncio.sleep(0.05)
    os.rmdir(mine)
    if c.n == 2 and not os.path.exists("mended"):
        raise KeyboardInterrupt
    assert c.n > 1
"""


def test_the_printed_command_has_what_no_record_keeps(project, monkeypatch):
    project.write("pytest.ini", "[pytest]\ntestpaths = tests")
    project.write(
        "my evals/conftest.py", "def pytest_addoption(parser): parser.addoption('--flavour')"
    )
    project.write("tests/test_plain.py", "def test_plain(): ...")
    project.write("running/.keep", "")
    project.write("beside.py", "")
    small = (project.root / "reeval.yaml").read_text() + "budget: {attempts: 1, usd: 3}"
    project.write("my evals/small.yaml", small)
    project.evals(STOPS, "my evals/test_é.py")
    monkeypatch.setenv("REEVAL_CONCURRENCY", "1")
    words = "--reeval-config", "my evals/small.yaml", "my evals", "--flavour", "sweet and sour"
    first = project.run(*words, "--reeval-force", "--maxfail", "2", "--reeval-runs", "4")
    monkeypatch.delenv("REEVAL_CONCURRENCY")
    project.write("mended", "")

    result = run_what_was_printed(project, first)

    assert [each["outcome"] for each in result.attempts] == ["fail", "pass", "pass", "pass"]
    assert all(
        a["observations"] == {"flavour": "sweet and sour", "at once": 1} for a in result.attempts
    )
    assert "It may spend $3.00 more" in said(result)


def test_a_resume_reads_the_config_that_the_run_was_given(project):
    project.write("small.yaml", (project.root / "reeval.yaml").read_text() + "budget: {usd: 3}")
    project.evals("async def test_e(c):\n    raise KeyboardInterrupt")
    project.run("--reeval-config=small.yaml")

    assert "It may spend $3.00 more" in said(project.resume())
