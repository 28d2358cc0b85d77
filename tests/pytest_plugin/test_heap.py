"""What the garbage collector does in a run never changes its result."""

import pytest


def test_a_finalizer_that_parses_source_does_not_crash_a_report(project):
    project.evals("""
        import ast, gc

        class Litter:
            is_wanted = True

            def __init__(self):
                self.cycle = self

            def __del__(self):
                if Litter.is_wanted:
                    ast.parse("1")
                    Litter()

        @pytest.fixture
        def litter():
            before = gc.get_threshold()
            gc.set_threshold(20, 1, 1_000_000)
            Litter()
            yield
            Litter.is_wanted = False
            gc.set_threshold(*before)

        async def test_fails(c, litter):
            assert 0
    """)

    result = project.run()

    assert (result.code, result.attempt["error"]["kind"]) == (1, "assertion")


def test_attempts_with_large_files_are_freed_as_the_run_goes_on(project):
    project.evals("""
        import gc, weakref

        gc.disable()
        attempts = weakref.WeakSet()

        @pytest.mark.reeval(runs=12, harness=fake_harness(files={"a": "-" * 1_000_000}))
        async def test_large(c):
            attempts.add(c)
            await c.send("Go.")
            assert len(attempts) <= 6
    """)
    assert project.run("--reeval-concurrency=1").outcomes == {"passed": 12}


@pytest.mark.parametrize("args", [[], ["-n1"]])
def test_nothing_stays_frozen_for_a_program_that_calls_pytest(project, args):
    project.evals("async def test_e(c): assert 1")
    project.write(
        "program.py",
        f"""
        import gc, pytest

        before = gc.get_freeze_count(), gc.get_threshold()
        assert pytest.main({args}) == 0
        assert gc.get_freeze_count() <= before[0] and gc.get_threshold() == before[1]
        """,
    )

    assert project.pytester.runpython(project.root / "program.py").ret == 0
