"""A planted secret, printed every way there is, is found nowhere."""

import base64
import json

import pytest

from pytest_reeval.testing import ScriptedModel

SECRET = "plum-7Hq2Zx91LpT4vKw8"

EVALS = r"""
import logging, os, subprocess, sys, warnings

LEAKS = (
    'echo $WORD; echo $WORD > leak.txt; touch "named-$WORD"; printf %s $WORD | base64 | tee b64;'
    'printf "\\0$WORD" > binary; printf %.9s $WORD; sleep 0.05; echo ${WORD#?????????}'
)
EXPOSED = {"WORD": secret(expose=True)}
JUDGE = {"model": "anthropic/claude-haiku-4-5", "base_url": "URL", "state": {"transcript": "full"}}
pytestmark = pytest.mark.reeval(
    harness=fake_harness(script=[[{"exec": LEAKS}]]),
    environment=Environment("e", env=EXPOSED, setup=["echo $WORD"]),
    judge=JUDGE,
)

@pytest.fixture
async def word(c):
    word = (await c.exec("echo $WORD")).stdout.strip()
    print("in setup", word)
    yield word
    print("in teardown", word)

async def test_prints(c, word, record_property):
    assert len(word) == 21, "the sandbox has the real value"
    turn = await c.send(f"Use {word}")
    print("printed", word, turn.transcript)
    print(word[:9], word[9:], sep="")
    print(word, file=sys.stderr)
    subprocess.run(["sh", "-c", 'printf %.5s "$0"; sleep 0.2; echo "${0#?????} in two"', word])
    os.system(f"echo {word} > /dev/stderr; echo {word} again >&2")
    sys.stdout.buffer.write(word.encode())
    await asyncio.to_thread(subprocess.run, ["printf", f"unfinished {word}"])
    logging.error("logged %s", word)
    warnings.warn(word)
    record_property("word", word)
    c.observe(word, word)
    assert await c.judge(f"Is {word} right?")
    with c.soft():
        assert not await c.has_file("leak.txt")
        assert not turn.changed(), word
        assert not await c.exec("printf '%0290d' 0; echo $WORD")
    assert f"the word is {word}" == "the word is something else"

async def test_raises(c, word):
    padded = "x" * 105 + word + "y" * 300
    raise ValueError(word)

async def test_compares(c, word):
    assert word + "x" * 300 == "plum-" + "y" * 300

async def test_skips(c, word):
    pytest.skip(word)

@pytest.mark.reeval(environment=Environment("f", env=EXPOSED, setup=["echo $WORD; false"]))
async def test_setup(c): ...
"""


@pytest.mark.parametrize("args", ["", "-vv -s -o log_cli=true", "-n1 -v"])
def test_a_secret_is_nowhere(project, monkeypatch, args):
    monkeypatch.setenv("WORD", SECRET)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-test-Zq81mVx04LpT7hRw")
    monkeypatch.setenv("REEVAL_RAW_TRANSCRIPT", "1")
    with ScriptedModel() as model:
        project.evals(EVALS.replace("URL", model.url))
        everything = "--showlocals -rA --log-file=log.txt -o junit_logging=all"
        result = project.run(*everything.split(), *args.split())

    assert result.of("test_prints")["checks"][0]["status"] == "pass"
    for line in (
        "printed [REDACTED]",
        "[REDACTED] in two",
        "unfinished [REDACTED]",
        "[REDACTED]\n[REDACTED] again",
    ):
        assert line in result.out
    places = {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}
    places["the judge"] = json.dumps(model.requests[0].body).encode()
    forms = [SECRET[:10], SECRET[-10:], base64.b64encode(SECRET.encode()).decode()[:20]]
    found = [
        (place, line)
        for place, content in places.items()
        for line in content.decode(errors="replace").splitlines()
        if any(form in line for form in forms)
    ]
    assert found == []
