"""Saving a file once it has been imported changes nothing about the run."""

import pytest

SAVE = """
from pathlib import Path

def save(*names):
    for path in map(Path, names):
        text = path.read_text()
        if not text.startswith("# Saved"):
            path.write_text("# Saved\\n\\n" + text.replace("as " + "imported", "as saved"))
"""

CONFTEST = """
from saving import save

def in_conftest():
    assert 1, "conftest as imported"
"""

EVALS = """
from conftest import in_conftest
from saving import save

def test_ordinary():
    {in_a_test}

async def test_e(c):
    in_conftest()
    assert 0, "eval as imported"

{at_import}
"""

BOTH = 'save("test_e.py", "conftest.py")'


@pytest.fixture(autouse=True)
def saving(project):
    project.write("saving.py", SAVE)
    project.write("conftest.py", CONFTEST)


def evals(*, in_a_test="pass", at_import=""):
    return EVALS.format(in_a_test=in_a_test, at_import=at_import)


@pytest.mark.parametrize(
    ("source", "hook", "args"),
    [
        (evals(in_a_test=BOTH), "", []),
        (evals(in_a_test=BOTH), "", ["-n1"]),
        (evals(in_a_test='import os; os.remove("test_e.py")'), "", []),
        (evals(in_a_test='open("test_e.py", "w").write("def half(")'), "", []),
        (evals(at_import=BOTH), "", ["--import-mode=append", "--assert=plain"]),
        (evals(), f"def pytest_collection_modifyitems(): {BOTH}", []),
    ],
    ids=["in a test", "xdist", "removed", "half written", "at import", "after collection"],
)
def test_the_checks_are_those_that_were_imported(project, source, hook, args):
    project.write("conftest.py", CONFTEST + hook)
    project.evals(source)

    result = project.run(*args)

    checks = [(check["label"], check["status"]) for check in result.attempt["checks"]]
    assert checks == [("conftest as imported", "pass"), ("eval as imported", "fail")]
    assert '>       assert 0, "eval as imported"' in result.told("test_e")


def test_a_conftest_that_is_saved_during_its_own_import_stops_the_run(project):
    project.write("conftest.py", CONFTEST + 'save("conftest.py")')
    project.evals(evals())

    result = project.run()

    assert (result.code, result.outcomes) == (2, {"passed": 1, "skipped": 1})
    assert "conftest.py was saved while pytest was importing it" in result.out


def test_a_module_that_a_body_imports_is_the_one_that_was_read(project):
    project.write("late.py", 'TEXT = "as imported"')
    project.write(
        "conftest.py",
        """
        from pytest_reeval.pytest_plugin.collection.python_files import PythonFiles

        def pytest_collection_modifyitems(config):
            PythonFiles.of(config).read(config.rootpath / "late.py")
        """,
    )
    project.evals("""
        from saving import save

        async def test_e(c):
            save("late.py")
            import late
            assert late.TEXT == "as imported"
    """)

    assert project.run().outcomes == {"passed": 1}


def test_workers_that_imported_different_files_run_nothing(project):
    project.evals("async def test_e(c): assert 1, 'as imported'")
    project.write(
        "conftest.py",
        """
        import os, time
        from saving import save

        def pytest_sessionstart():
            while os.environ.get("PYTEST_XDIST_WORKER") == "gw1" and not os.path.exists("saved"):
                time.sleep(0.02)

        def pytest_collection_modifyitems():
            save("test_e.py")
            open("saved", "w").close()
        """,
    )

    result = project.run("-n2")

    assert (result.code, result.outcomes) == (2, {"skipped": 1})
    assert "test_e.py was saved while the workers were starting" in result.out


def test_a_worker_that_replaces_another_does_not_run_what_was_saved(project):
    project.evals("""
        import os
        from saving import save

        @pytest.mark.reeval(runs=3)
        async def test_e(c):
            if c.n == 1:
                save("test_e.py")
                os._exit(1)
            assert 1, "as imported"
    """)

    result = project.run("-n1")

    assert result.code == 3
    assert "test_e.py, which was saved after the run began" in result.out
    assert {attempt["outcome"] for attempt in result.attempts} == {"infra_error"}
