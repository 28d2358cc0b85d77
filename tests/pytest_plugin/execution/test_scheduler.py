"""Attempts at once in one process. A barrier shows it: nobody passes until all have arrived."""

import re

import pytest

MEETING = """
import asyncio
barriers = {}

async def meet(name, parties):
    await barriers.setdefault(name, asyncio.Barrier(parties)).wait()
"""


@pytest.fixture(autouse=True)
def meeting(project, monkeypatch):
    project.write("meeting.py", MEETING)
    monkeypatch.setenv("REEVAL_CONCURRENCY", "8")
    project.config("sandbox: {kind: fake}\nharness: {kind: fake}\ntimeout: 30s")


def test_attempts_overlap_across_files_and_classes_and_keep_their_own_output(project):
    source = """
        import logging, sys
        from meeting import meet

        async def talk(c, name):
            print("out of", name)
            await meet("all", 4)
            print("err of", name, file=sys.stderr)
            await asyncio.to_thread(logging.warning, "log of %s", name)
            assert 0

        async def test_{0}1(c):
            await talk(c, "{0}1")

        class TestClass:
            async def test_{0}2(self, c):
                await talk(c, "{0}2")
    """
    project.evals(source.format("a"), "one/test_a.py")
    project.evals(source.format("b"), "two/test_b.py")

    result = project.run("-o", "junit_logging=all")

    for name in ("a1", "a2", "b1", "b2"):
        assert result.of(f"test_{name}")["error"]["kind"] == "assertion"
        said = re.findall(r"(out|err|log) of (\w\d)$", result.told(f"test_{name}"), re.M)
        assert sorted(said) == [("err", name), ("log", name), ("out", name)]


FIXTURES = """
import itertools, pytest_asyncio
from meeting import meet

events, numbers = [], itertools.count()

@pytest.fixture
def number():
    return next(numbers)

@pytest.fixture
def sync_with_c(c, number):
    yield number
    events.append(("sync", number))

@pytest.fixture
async def prepared(c, number):
    await c.write_file("number", str(number))
    yield
    events.append(("async", int(await c.read_file("number"))))

@pytest.mark.reeval(runs=3)
async def test_own_values(prepared, sync_with_c, number, tmp_path, c):
    (tmp_path / "number").write_text(str(number))
    await meet("own", 3)
    assert await c.read_file("number") == (tmp_path / "number").read_text() == str(sync_with_c)
    events.append(("body", number))

def test_each_was_torn_down_once_after_its_body():
    for number in range(3):
        assert [what for what, n in events if n == number] == ["body", "sync", "async"]

async def greet(reader, writer):
    writer.write(b"hi")
    writer.close()

async def serve():
    async with await asyncio.start_server(greet, "127.0.0.1") as server:
        yield server.sockets[0].getsockname()

plain_server = pytest.fixture(serve, name="plain_server")

@pytest_asyncio.fixture
async def marked_server():
    async for address in serve():
        yield address

@pytest_asyncio.fixture(scope="module")
async def module_server():
    async for address in serve():
        yield address

async def test_servers(c, plain_server, marked_server, module_server):
    for address in (plain_server, marked_server, module_server):
        reader, writer = await asyncio.open_connection(*address)
        assert await reader.read() == b"hi"
        writer.close()

@pytest.fixture
async def turn(c):
    return await c.send("go")

async def test_through_a_fixture(turn):
    assert turn.text == "Done."

@pytest.mark.asyncio
async def test_ordinary_async(marked_server):
    reader, writer = await asyncio.open_connection(*marked_server)
    assert await reader.read() == b"hi"
    writer.close()

@pytest.mark.asyncio
async def test_marked(c):
    assert await c.exec("true")

@pytest.fixture(scope="module", params=["x", "y"])
def wide(request):
    state = {"name": request.param, "open": True}
    yield state
    state["open"] = False

@pytest.mark.reeval(runs=2)
async def test_wide(c, wide):
    await meet(wide["name"], 2)
    await c.send("go")
    assert wide["open"]

@pytest.fixture(params=[1, 2])
def case(request):
    return request.param

async def test_cases(c, case):
    await meet("cases", 2)
    assert case

@pytest.fixture(scope="class")
def per_class():
    yield (state := ["open"])
    state.clear()

class TestFirst:
    async def test_first(self, c, per_class):
        await c.send("go")
        assert per_class

class TestSecond(TestFirst):
    pass

@pytest.mark.skip
async def test_marked_skip(c):
    assert 0

@pytest.fixture
def skipping():
    pytest.skip("in a fixture")

async def test_fixture_skip(c, skipping):
    assert 0

async def test_body_skip(c):
    pytest.skip("in the body")

@pytest.mark.reeval(runs=2)
async def test_patches(c, monkeypatch):
    import os
    monkeypatch.setenv("WHOSE", str(c.n))
    await c.send("go")
    assert os.environ["WHOSE"] == str(c.n)

@pytest.mark.reeval(runs=2, concurrent=True)
async def test_overridden(c, monkeypatch):
    await meet("overridden", 2)
    assert 1

async def test_capture(c, capsys, caplog):
    import logging
    print("printed")
    logging.warning("logged")
    assert (capsys.readouterr().out, caplog.messages) == ("printed\\n", ["logged"])
"""


@pytest.mark.parametrize("mode", ["strict", "auto"])
def test_fixtures_of_every_kind(project, mode):
    project.evals(FIXTURES)

    result = project.run(f"--asyncio-mode={mode}", "-W", "error")

    assert result.outcomes == {"passed": 21, "skipped": 3}
    assert result.record["summary"]["skipped"] == 3
    (note,) = (note for note in result.record["notes"] if "monkeypatch" in note)
    assert note.startswith("test_e.py::test_patches ran alone")


def test_a_neighbour_that_blocks_times_nobody_else_out(project):
    project.evals("""
        import time
        from meeting import meet

        @pytest.mark.reeval(timeout="2s")
        async def test_on_the_engine(c):
            await meet("all", 3)
            assert await c.exec("sleep 0.2")

        @pytest.mark.reeval(timeout="2s")
        async def test_on_the_loop(c):
            await meet("all", 3)
            await asyncio.sleep(0.2)
            assert await c.exec("true")

        @pytest.mark.reeval(timeout="2s")
        async def test_blocks(c):
            await meet("all", 3)
            await asyncio.sleep(0.05)
            time.sleep(2.5)
            assert await c.exec("true")
    """)

    result = project.run()

    assert [attempt["outcome"] for attempt in result.attempts] == ["pass", "pass", "fail"]
    assert result.of("test_blocks")["error"]["kind"] == "timeout"


def test_x_cancels_what_is_running_and_tears_it_down(project):
    project.evals("""
        from pathlib import Path
        from meeting import meet

        @pytest.fixture
        def tidy(c):
            yield
            Path("tidied").touch()

        async def test_slow(c, tidy):
            await meet("both", 2)
            await c.exec("sleep 600")
            Path("went on").touch()

        async def test_fails(c):
            await meet("both", 2)
            assert 0

        def test_later():
            pass
    """)

    result = project.run("-x")

    assert (result.code, result.outcomes) == (1, {"failed": 1})
    assert result.of("test_slow")["skip"]["cause"] == "cancelled"
    assert (project.root / "tidied").exists()
    assert not (project.root / "went on").exists()


def test_attempts_start_in_whole_rounds(project):
    project.evals("""
        @pytest.mark.reeval(runs=2)
        @pytest.mark.parametrize("case", "ab")
        async def test_e(c, case): ...
    """)

    ids = re.findall(r"\[(.*)\]", project.run("--collect-only", "-q").out)

    assert ids == ["a-fake-run1", "b-fake-run1", "a-fake-run2", "b-fake-run2"]
    assert not (project.root / ".reeval").exists()


def test_attempts_that_wait_for_their_harness_keep_no_other_from_starting(project):
    project.evals("""
        from meeting import meet

        @pytest.mark.reeval(runs=3, harness=fake_harness(id="scarce", max_concurrent=1))
        async def test_scarce(c):
            if c.n == 1:
                await meet("both", 2)
            assert 1

        async def test_other(c):
            await meet("both", 2)
            assert 1
    """)

    assert project.run("--reeval-concurrency=2").outcomes == {"passed": 4}
