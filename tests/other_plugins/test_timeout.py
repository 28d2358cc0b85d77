"""pytest-timeout's limit is each attempt's own, however many are running."""

import json

import pytest


def kinds(result):
    return {
        each["id"].partition("::")[2].partition("[")[0]: (each["error"] or {}).get("kind")
        for each in result.attempts
    }


@pytest.mark.parametrize("args", ["--timeout-method=signal", "--timeout-method=thread", "-n2"])
def test_only_the_slow_attempt_is_cut(project, beside, monkeypatch, tmp_path, args):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    project.evals("""
        @pytest.mark.timeout(1)
        async def test_marked(c):
            await c.exec("sleep 600")

        async def test_unmarked(c):
            await c.exec("sleep 600")

        @pytest.mark.timeout(0)
        async def test_exempt(c):
            assert await c.exec("sleep 3.5")

        @pytest.mark.timeout(120)
        async def test_quick(c):
            assert await c.exec("true")

        @pytest.mark.timeout(2)
        async def test_last_waits_for_the_others(c):
            raise ValueError
    """)

    result = beside("timeout", "--timeout=1", args)

    assert kinds(result) == {
        "test_marked": "timeout",
        "test_unmarked": "infra",
        "test_exempt": None,
        "test_quick": None,
        "test_last_waits_for_the_others": "exception",
    }
    assert "add @pytest.mark.timeout(0)" in result.told("test_unmarked")
    assert not list(tmp_path.glob("reeval*"))


def test_the_signal_finds_the_code_that_blocks(project, beside):
    project.evals("""
        import time

        @pytest.fixture
        def stuck(c):
            time.sleep(600)

        async def test_neighbour(c):
            await asyncio.sleep(1)
            assert await c.exec("true")

        @pytest.mark.timeout(2, func_only=True)
        async def test_blocks(c):
            time.sleep(600)

        @pytest.mark.timeout(0.1)
        async def test_fixture_blocks(c, stuck): ...

        @pytest.mark.timeout(0.1)
        def test_ordinary():
            time.sleep(600)
    """)

    result = beside("timeout")

    assert kinds(result) == {
        "test_neighbour": None,
        "test_blocks": "timeout",
        "test_fixture_blocks": "infra",
    }
    assert result.outcomes == {"passed": 1, "failed": 2, "errors": 1}


def test_the_sessions_timeout_cancels_what_is_running(project, beside):
    project.evals("""
        from pathlib import Path

        @pytest.fixture
        def tidy(c):
            yield
            Path("torn down").touch()

        @pytest.mark.reeval(runs=2)
        async def test_e(c, tidy):
            await c.exec("sleep 600")
    """)

    # Not through `beside`: it exits 1 with no failure in the JUnit file, as without evals.
    project.pytester.runpytest_subprocess("--session-timeout=0.001", timeout=300)

    (attempt,) = project.root.glob(".reeval/runs/**/attempt.json")
    assert json.loads(attempt.read_bytes())["skip"]["reason"].startswith("session-timeout")
    assert (project.root / "torn down").exists()
