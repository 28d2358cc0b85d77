import pytest


@pytest.mark.parametrize("processes", ["-n0", "-n2"])
def test_a_fixture_gets_the_harness_once_the_body_before_it_has_ended(project, processes):
    project.evals("""
        import os

        @pytest.fixture
        async def turn(c):
            turn = await c.send("go")
            if c.n == 3:
                raise RuntimeError("broken")
            os.mkdir("taken")
            return turn

        @pytest.mark.reeval(runs=6, harness=fake_harness(max_concurrent=1))
        async def test_e(c, turn):
            await asyncio.sleep(0.1)
            os.rmdir("taken")
            assert turn.text
    """)

    result = project.run(processes, "--reeval-concurrency=4")

    assert result.outcomes == {"passed": 5, "errors": 1}
