"""Which asserts become checks, and under what label."""

import pytest

CONFTEST = """
async def in_conftest(c):
    assert c.n == 1, "from the conftest"
"""

EVALS = """
import functools
from conftest import in_conftest

def in_module(value):
    assert value, "from the module"

def logged(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)
    return wrapper

@pytest.fixture
def asserting():
    assert 1, "in a fixture"

async def test_labels(c, asserting):
    name = "é"
    assert name == "é"
    assert name, f"named {name}"
    assert name, name.upper()
    assert (
        1
        < 2
    )

async def test_helpers(c):
    def nested():
        assert 1, "nested"
    in_module(1)
    await in_conftest(c)
    nested()
    await asyncio.to_thread(in_module, 1)

class TestClass:
    @logged
    async def test_method(self, c):
        assert self, "in a method"

async def test_once(c):
    seen = []
    assert seen.append(1) is None
    assert (n := len(seen)) and n == 1, "once"

async def test_caught(c):
    for n in range(2):
        try:
            assert n, "retried"
        except AssertionError:
            pass
    with c.soft(), pytest.raises(AssertionError):
        assert 0, "expected"

async def test_soft(c):
    with c.soft():
        assert 0, "first"
        in_module(0)
        assert 1, "goes on"
    c.check([], "by check")
    c.check([1], "holds")

async def test_soft_then_hard(c):
    c.check(False, "soft")
    assert [1, 2] == [1, 3], "hard"
    assert 1, "never reached"

async def test_evidence(c):
    result = await c.exec("echo why; exit 1")
    assert result.exit_code == 0

def test_ordinary():
    with pytest.raises(AssertionError, match="from the module"):
        in_module(0)
"""

CHECKS = {
    "test_labels": ['pass name == "é"', "pass named é", "pass name", "pass 1 < 2"],
    "test_helpers": [
        "pass from the module",
        "pass from the conftest",
        "pass nested",
        "pass from the module",
    ],
    "test_method": ["pass in a method"],
    "test_once": ["pass seen.append(1) is None", "pass once"],
    "test_caught": ["caught retried", "pass retried", "caught expected"],
    "test_soft": [
        "fail first",
        "fail from the module",
        "pass goes on",
        "fail by check",
        "pass holds",
    ],
    "test_soft_then_hard": ["fail soft", "fail hard"],
}


@pytest.fixture(params=["rewrite", "plain"])
def ran(project, shared_run, request):
    project.write("conftest.py", CONFTEST)
    return shared_run(EVALS, f"--assert={request.param}")


def test_each_assert_is_a_check(ran):
    found = {
        name: [f"{check['status']} {check['label']}" for check in ran.of(name)["checks"]]
        for name in CHECKS
    }

    assert found == CHECKS
    assert ran.outcomes == {"passed": 6, "failed": 3}


def test_every_failure_is_shown(ran):
    assert ran.told("test_soft").startswith("3 checks failed")
    assert "An earlier check failed too: soft" in ran.told("test_soft_then_hard")
    assert "$ echo why; exit 1" in ran.told("test_evidence")


def test_introspection_stays(project, shared_run):
    project.write("conftest.py", CONFTEST)
    ran = shared_run(EVALS, "--assert=rewrite")

    assert "At index 1 diff: 2 != 3" in ran.told("test_soft_then_hard")


def test_a_file_as_windows_saves_it(project):
    source = '\ufeffasync def test_e(c):\r\n    assert "é" != (\r\n        "e")\r\n'
    (project.root / "test_é b.py").write_bytes(source.encode())

    assert project.run().attempt["checks"][0]["label"] == '"é" != ( "e")'


def test_an_ordinary_test_keeps_introspection_for_a_method_named_like_a_matcher(project):
    project.evals("""
        class Repo:
            def changed(self, path):
                return False

        def test_ordinary():
            path = "a" + ".py"
            assert Repo().changed(path)

        async def test_e(c):
            assert (await c.send("Greet.")).changed("b.py")
    """)

    result = project.run()

    assert "where False = changed('a.py')" in result.out
    assert "where False" not in result.told("test_e")
