"""However much the agent leaves or prints, it gets a verdict, and never a pass for what was cut."""

import json
import re

import pytest

from pytest_reeval.attempt.cut_text import CutText
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.testing import ScriptedModel

EVALS = r"""
def agent(command):
    return pytest.mark.reeval(harness=fake_harness(script=[[{"exec": command}]]))

def around(size):
    half = f"yes {'x' * 79} | head -c {size // 2}"
    return f"{{ {half}; echo FAILED; {half}; }}"

SPARSE = "dd if=/dev/null of=out bs=1048576 seek=150; echo FAILED >> out; " \
    "dd if=/dev/null of=out bs=1048576 seek=300"

@agent(SPARSE)
async def test_file(c):
    await c.send("Go.")
    assert await c.has_file("out")
    assert await c.has_file("out", "FAILED") and not await c.has_file("out", "PASSED")
    assert await c.has_file("out", re.compile("fail(ed)?$", re.I | re.M))

@agent(SPARSE)
async def test_read(c):
    await c.send("Go.")
    assert "PASSED" not in await c.read_file("out")

async def test_outputs(c):
    await c.send("Go.")
    flood = around(10_000_000)
    handle = await c.exec(f"{flood} >&2", background=True)
    fed = await c.exec("cat", stdin="x" * 5_000_000 + "FAILED" + "x" * 5_000_000)
    for text in ((await c.exec(flood)).stdout, (await handle.wait()).stderr, fed.stdout):
        assert re.search("FAILED", text) and len(text) >= 10_000_006
    assert not fed.truncated

async def test_not_in(c):
    await c.send("Go.")
    result = await c.exec(around(10_000_000))
    assert "FAILED" not in result.stdout

async def test_flood(c):
    await c.send("Go.")
    assert "FAILED" not in (await c.exec(around(300_000_000))).stdout

@agent(f"{around(7_000_000)} | tee a b > c; {around(9_000_000)} > d")
async def test_patch(c):
    turn = await c.send("Go.")
    assert turn.diff.patch.count("FAILED") == 4

@agent(f"{SPARSE}; echo work > a")
async def test_cut_patch(c):
    turn = await c.send("Go.")
    assert "+work" in turn.diff.patch
    assert "FAILED" not in turn.diff.patch

@agent(around(1_000_000))
async def test_tool(c):
    (call,) = (event for event in (await c.send("Go.")).transcript if event.type == "tool")
    assert "FAILED" in call.output

@agent(f"{around(1_300_000)} > run.log; {around(20_000_000)} > huge.log; seq 5000 > work.py")
async def test_judged(c):
    await c.send("Go.")
    assert await c.judge("Good?")
    assert await c.judge("Good?", state={"contents": ["*.log"]}, on="y\n" * 1_000_000)

async def test_question(c):
    await c.send("Go.")
    assert await c.judge("Good?" * 100_000)
"""


@pytest.mark.parametrize("name", ["file", "outputs", "patch", "tool", "judged"])
def test_a_check_sees_all_of_it(shared_run, name):
    assert shared_run(EVALS).of(f"test_{name}")["error"] is None


def test_a_word_in_the_middle_of_a_long_output_fails_its_check(shared_run):
    assert shared_run(EVALS).of("test_not_in")["error"]["kind"] == "assertion"


@pytest.mark.parametrize("name", ["read", "flood", "cut_patch"])
def test_what_cannot_be_seen_is_the_agents_failure(shared_run, name):
    attempt = shared_run(EVALS).of(f"test_{name}")
    assert (attempt["outcome"], attempt["error"]["code"]) == ("fail", "LIMIT_EXCEEDED")
    assert [check["status"] for check in attempt["checks"]] == ["pass"] * (name == "cut_patch")


def test_a_huge_question_is_the_evals_mistake(shared_run):
    assert shared_run(EVALS).of("test_question")["error"]["code"] == "MISUSE"


def test_the_judge_sees_the_work_and_a_marker_for_each_large_file(shared_run):
    ran = shared_run(EVALS)
    folder = ran.project.folder(ran, ran.of("test_judged"))
    first, second = (
        each["state"] for each in json.loads((folder / "judge-input.json").read_text())
    )

    assert "".join(f"+{n}\n" for n in range(1, 5001)) in first["diff"]
    assert re.search(r"b/run\.log\n[^[]*\[too large to show whole", first["diff"])
    assert re.search(r"\[huge\.log: .*(not shown|too large to show)\]", first["diff"])
    assert all("too large to show" in text for text in second["contents"].values())
    assert "too large to show" in second["output"]


@pytest.mark.parametrize(("refusals", "outcome"), [(2, "pass"), (100, "infra_error")])
def test_a_judge_that_takes_less_is_shown_less(project, refusals, outcome):
    with ScriptedModel() as model:
        model.fail(413, times=refusals)
        project.evals(f"""
            work = "for n in $(seq 40); do seq 900 > $n; done"

            @pytest.mark.reeval(
                harness=fake_harness(script=[[{{"exec": work}}]]),
                judge={{"model": "anthropic/claude-haiku-4-5", "base_url": "{model.url}"}},
            )
            async def test_a(c):
                await c.send("Go.")
                assert await c.judge("Good?")
        """)
        result = project.run()

    assert result.attempt["outcome"] == outcome
    sizes = [len(request.text) for request in model.requests]
    assert sizes[0] > 170_000 > 45_000 > sizes[2]


def test_cut_text_answers_only_what_its_parts_can():
    text = CutText.of("first", "kept", "last", lambda: ReevalError(Code.LIMIT_EXCEEDED, "cut"))

    assert ("irs" in text, "kept" in text, text[:2], text[-2:]) == (True, True, "fi", "st")
    assert (text.startswith("fir"), text.endswith("x"), bool(text)) == (True, False, True)
    for use in ('"stla" in t', "t.lower()", "len(t)", "t[:9]", "t[-9:]", 'f"{t}"', '"" + t'):
        with pytest.raises(ReevalError):
            eval(use, {"t": text})
    with pytest.raises(TypeError):
        re.search("x", text)
