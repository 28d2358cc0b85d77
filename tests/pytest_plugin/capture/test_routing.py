"""A planted secret, printed every way there is, is found nowhere."""

import base64
import json

import pytest

from pytest_reeval.testing import ScriptedModel

SECRET = "plum-7Hq2Zx91LpT4vKw8"
KEY = "sk-test-Zq81mVx04LpT7hRw"

EVALS = r"""
import ctypes, logging, os, subprocess, sys, warnings

LEAKS = (
    'echo $WORD; echo $WORD > leak.txt; touch "named-$WORD"; printf %s $WORD | base64 | tee b64;'
    'printf "\\0$WORD" > binary; printf %.9s $WORD; sleep 0.05; echo ${WORD#?????????}'
)
A_GLOBAL = os.environ["WORD"]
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

async def test_bypasses_python(c, word):
    os.write(1, word[:9].encode())
    await asyncio.sleep(0.1)
    os.write(1, f"{word[9:]} raw\n".encode())
    os.write(2, f"{word} raw error\n".encode())
    ctypes.CDLL(None).printf(f"{word} from C\n".encode())
    # This holds the interpreter's lock while it writes more than a pipe takes.
    ctypes.PyDLL(None).write(1, b"." * 70_000 + b"\n", 70_001)
    os.waitpid(os.posix_spawnp("echo", ["echo", word, "spawned"], os.environ), 0)
    assert 1

async def test_outside_capture(c, word, capfd):
    with capfd.disabled():
        os.write(1, f"{word} uncaptured\n".encode())
    assert 1

async def test_junit(c, word, record_testsuite_property):
    record_testsuite_property("word", word)
    assert 1

@pytest.mark.parametrize("key", [os.environ["ANTHROPIC_API_KEY"]] * 2)
async def test_id(c, key):
    assert not key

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


@pytest.mark.parametrize(
    "args",
    ["--debug", "-vv -s -o log_cli=true", "--capture=sys", "--capture=tee-sys", "-n1 -v --debug"],
)
def test_a_secret_is_nowhere(project, monkeypatch, args):
    monkeypatch.setenv("WORD", SECRET)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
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
        *(f"[REDACTED] {how}" for how in ("raw", "raw error", "from C", "spawned")),
    ):
        assert line in result.out
    places = {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}
    places["the terminal"] = result.out.encode()
    places["the judge"] = json.dumps(model.requests[0].body).encode()
    forms = [KEY, SECRET[:10], SECRET[-10:], base64.b64encode(SECRET.encode()).decode()[:20]]
    found = [
        (place, line)
        for place, content in places.items()
        for line in content.decode(errors="replace").splitlines()
        if any(form in line for form in forms)
    ]
    assert found == []


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="this pytest has no subtests")
def test_a_subtests_report_is_masked(project, monkeypatch):
    monkeypatch.setenv("A_TOKEN", SECRET)
    project.evals("""
        import os

        async def test_e(c, subtests):
            assert 1
            with subtests.test("part"):
                raise ValueError(os.environ["A_TOKEN"])
    """)

    out = project.pytester.runpytest_subprocess().stdout.str()

    assert "ValueError: [REDACTED]" in out
    assert SECRET not in out


def test_the_paste_of_an_interrupted_run_is_masked(project, monkeypatch):
    monkeypatch.setenv("A_TOKEN", SECRET)
    project.write(
        "conftest.py",
        """
        import pathlib, _pytest.pastebin

        _pytest.pastebin.create_new_paste = pathlib.Path("paste").write_bytes
        """,
    )
    project.evals("""
        import os

        async def test_e(c, pytestconfig):
            token = os.environ["A_TOKEN"]
            pytestconfig.get_terminal_writer().line(f"written {token}")
            raise KeyboardInterrupt(token)
    """)

    result = project.run("--pastebin=all", "--full-trace", "--showlocals")

    paste = (project.root / "paste").read_text()
    assert "written [REDACTED]" in paste
    assert "KeyboardInterrupt: [REDACTED]" in paste
    assert SECRET not in paste + result.out
