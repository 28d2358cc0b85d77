def test_only_the_eval_can_skip_an_attempt_and_the_agents_code_cannot(project):
    project.evals("""
        async def test_agents(c):
            await c.send("Go.")
            exec("import unittest; raise unittest.SkipTest")

        async def test_own(c):
            await c.send("Go.")
            pytest.skip("not today")
    """)

    result = project.run()

    assert (result.code, result.of("test_agents")["error"]["kind"]) == (1, "exception")
    assert result.of("test_own")["outcome"] == "skipped"
