"""An eval that hooks or patches change gets the result that it gets alone, and so do the others."""

import pytest

HELPERS = """
import asyncio, contextlib, os
from os import chdir as go_to
from unittest.mock import patch

SETTINGS = {"owner": None}
OWNER = None
HOME = os.getcwd()

def seen():
    return os.environ.get("OWNER") or OWNER or SETTINGS["owner"] or os.path.relpath(".", HOME)

async def sees(wanted):
    for _ in range(5):
        assert seen() == wanted
        await asyncio.sleep(0.02)
    return True

def folder(name):
    os.makedirs(path := os.path.join(HOME, name), exist_ok=True)
    return path

def by_dict(name):
    return patch.dict(os.environ, OWNER=name)

def by_entry(name):
    return patch.dict(SETTINGS, owner=name)

def by_attribute(name):
    return patch("helpers.OWNER", name)

@contextlib.contextmanager
def by_write(name):
    os.environ["OWNER"] = name
    yield
    del os.environ["OWNER"]

def by_chdir(name):
    return contextlib.chdir(folder(name))

@contextlib.contextmanager
def by_monkeypatch(name):
    import pytest
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("helpers.OWNER", name)
        yield

class ByClass:
    def __init__(self, name):
        self.name = name

    def __enter__(self):
        go_to(folder(self.name))

    def __exit__(self, *error):
        go_to(HOME)
"""
WAYS = ["by_dict", "by_entry", "by_attribute", "by_write", "by_chdir", "by_monkeypatch"]

AMONG_NEIGHBOURS = """
import os, helpers
from unittest import mock
from helpers import sees

pytestmark = pytest.mark.reeval(runs=2)

async def test_before(c):
    await c.exec("true")
    assert await asyncio.gather(sees("."), sees("."))

{}

async def test_after(c):
    assert await sees(".")

def test_ordinary():
    assert helpers.seen() == "."
"""

IN_PLAIN_SIGHT = """
async def test_body(c):
    with mock.patch.dict(os.environ, OWNER=str(c.n)):
        assert await sees(str(c.n))

async def test_import(c):
    from unittest.mock import patch as p
    with p.object(helpers, "OWNER", "x"):
        assert await sees("x")

@mock.patch.dict(os.environ, OWNER="x")
async def test_dict_decorator(c):
    assert await sees("x")

@mock.patch("helpers.OWNER", "x")
class TestDecorated:
    async def test_class_decorator(self, c):
        assert await sees("x")

class TestMethod:
    def patched(self):
        return helpers.by_dict("x")

    async def test_method(self, c):
        with self.patched():
            assert await sees("x")

@pytest.fixture
def with_c(c):
    with helpers.by_dict(str(c.n)):
        yield

async def test_fixture(c, with_c):
    assert await sees(str(c.n))
"""

THROUGH = """
async def test_{0}(c):
    with helpers.{0}(str(c.n)):
        assert await sees(str(c.n))
"""


@pytest.fixture(autouse=True)
def at_once(project, monkeypatch):
    monkeypatch.setenv("REEVAL_CONCURRENCY", "8")
    project.write("helpers.py", HELPERS)


def notes(result):
    return "\n".join(result.record["notes"])


def test_an_eval_whose_code_patches_runs_alone(project):
    through_helpers = "".join(map(THROUGH.format, [*WAYS, "ByClass"]))
    project.evals(AMONG_NEIGHBOURS.format(IN_PLAIN_SIGHT + through_helpers))

    result = project.run()

    assert result.outcomes == {"passed": 31}
    assert "test_body and 7 more ran alone, as mock.patch may patch" in notes(result)
    assert "waited" not in notes(result)
    assert "test_before" not in notes(result)


def test_a_patch_that_no_code_shows_makes_the_others_wait(project):
    hidden = f"""
@pytest.mark.parametrize("way", {WAYS})
async def test_hidden(c, way):
    await c.exec("true")
    with getattr(helpers, way)(str(c.n)):
        assert await asyncio.gather(sees(str(c.n)), c.exec("true"))
"""
    project.evals(AMONG_NEIGHBOURS.format(hidden))

    result = project.run()

    assert result.outcomes == {"passed": 17}
    assert "test_hidden changed the process through mock.patch.dict" in notes(result)
    assert "ran alone" not in notes(result)


def test_waiting_for_the_process_uses_none_of_the_timeout(project):
    project.evals("""
        import helpers
        both = asyncio.Barrier(2)

        @pytest.mark.reeval(timeout="1.5s")
        async def test_waits(c):
            await both.wait()
            await asyncio.sleep(0.1)
            assert helpers.seen() == "."

        async def test_patches(c):
            await both.wait()
            with getattr(helpers, "by_dict")("x"):
                assert await c.exec("sleep 2")
    """)

    assert project.run().outcomes == {"passed": 2}


WRAPPER = """
import pytest, helpers

@pytest.hookimpl(wrapper=True)
def {}:
    helpers.OWNER = {}.name
    try:
        return (yield)
    finally:
        helpers.OWNER = None
"""
PAIR = """
import helpers

def pytest_runtest_setup(item):
    helpers.OWNER = item.name

def pytest_runtest_teardown():
    helpers.OWNER = None
"""


@pytest.mark.parametrize(
    ("hook", "conftest"),
    [
        ("pytest_runtest_call", WRAPPER.format("pytest_runtest_call(item)", "item")),
        ("pytest_runtest_protocol", WRAPPER.format("pytest_runtest_protocol(item)", "item")),
        ("pytest_pyfunc_call", WRAPPER.format("pytest_pyfunc_call(pyfuncitem)", "pyfuncitem")),
        ("pytest_runtest_setup", PAIR),
    ],
    ids=["call", "protocol", "pyfunc", "setup"],
)
def test_a_conftests_hook_is_around_the_body(project, hook, conftest):
    project.write("conftest.py", conftest)
    project.evals("""
        from helpers import sees

        @pytest.mark.reeval(runs=3)
        async def test_e(c):
            assert await sees(f"test_e[fake-run{c.n}]")
    """)

    result = project.run()

    assert result.outcomes == {"passed": 3}
    assert f"ran alone, as {hook} in conftest.py may patch" in notes(result)


@pytest.mark.parametrize("mode", ["strict", "auto"])
def test_a_hook_can_replace_the_function_and_its_arguments(project, mode):
    project.write(
        "conftest.py",
        """
        import pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_pyfunc_call(pyfuncitem):
            body = pyfuncitem.obj
            pyfuncitem.obj = lambda c, word: body(c, word + "!")
            pyfuncitem.funcargs["word"] += "b"
            return (yield)
        """,
    )
    project.evals("""
        @pytest.mark.parametrize("word", "a")
        async def test_e(c, word):
            assert word == "ab!"
    """)

    assert project.run(f"--asyncio-mode={mode}").outcomes == {"passed": 1}


def test_plain_evals_stay_concurrent_and_each_knows_its_own_name(project):
    project.write("other/conftest.py", WRAPPER.format("pytest_runtest_call(item)", "item"))
    project.write("other/test_other.py", "def test_other(): ...")
    project.write(
        "conftest.py",
        """
        import pytest

        def pytest_runtest_setup(item):
            if item.get_closest_marker("slow"):
                pytest.skip()
        """,
    )
    project.evals("""
        import os, subprocess
        from unittest import mock
        everyone, NAME = asyncio.Barrier(3), "PYTEST_CURRENT_TEST"

        def in_a_child():
            return subprocess.getoutput(f"echo \\"${NAME}\\"")

        @pytest.mark.reeval(runs=3, timeout="30s")
        async def test_e(c):
            await everyone.wait()
            seen = {os.environ[NAME], dict(os.environ)[NAME], in_a_child()}
            seen |= {await asyncio.to_thread(os.getenv, NAME), await asyncio.to_thread(in_a_child)}
            assert seen == {f"test_e.py::test_e[fake-run{c.n}] (call)"}
            assert mock.Mock() == mock.ANY
    """)

    result = project.run()

    assert (result.outcomes, notes(result)) == ({"passed": 4}, "")


def test_a_newer_pytest_runs_attempts_at_once(project):
    project.write("conftest.py", "import pytest\npytest.version_tuple = (99, 0, 0)")
    project.evals("""
        both = asyncio.Barrier(2)

        @pytest.mark.reeval(runs=2, timeout="30s")
        async def test_e(c):
            assert await both.wait() < 2
    """)

    assert project.run().outcomes == {"passed": 2}


def test_a_pytest_that_lacks_what_is_needed_runs_them_one_at_a_time_and_says_so(project):
    project.write(
        "conftest.py",
        """
        import inspect
        from _pytest import main, runner

        renamed = inspect.getsource(runner.SetupState).replace("self.stack", "self.entries")
        exec("from __future__ import annotations\\n" + renamed, vars(runner))
        main.SetupState = runner.SetupState
        """,
    )
    project.evals("@pytest.mark.reeval(runs=2)\nasync def test_e(c): assert 1")

    result = project.run()

    assert result.outcomes == {"passed": 2}
    assert "Attempts ran one at a time" in result.out
    assert "no attribute 'stack'" in notes(result)
