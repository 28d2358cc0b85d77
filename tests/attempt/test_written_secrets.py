def test_write_file_masks_a_secret_unless_it_is_exposed(project):
    project.write(".env", "STRIPE_KEY=Zq8vN2mK7xP4wR9t\n")
    project.evals("""
        async def written(c):
            await c.write_file("rc", open(".env").read())
            return await c.read_file("rc")

        async def test_masked(c):
            assert await written(c) == "STRIPE_KEY=REDACTED\\n"

        @pytest.mark.reeval(env={"STRIPE_KEY": secret(expose=True)})
        async def test_exposed(c):
            assert await written(c) == open(".env").read()
    """)

    result = project.run()

    assert result.outcomes == {"passed": 2}
    assert "masked in the sandbox's copy of rc" in result.out
