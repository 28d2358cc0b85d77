def test_a_project_that_was_moved_with_its_bytecode_uses_its_own_files(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    project.write("old/seed.txt", "here")
    project.evals(
        """
        from pytest_reeval import file

        @pytest.mark.reeval(environment=Environment("e", files={"seed.txt": file("seed.txt")}))
        async def test_e(c):
            assert await c.has_file("seed.txt", "here")
        """,
        "old/test_e.py",
    )
    project.run()
    assert list(project.root.glob("old/__pycache__/test_e*"))
    (project.root / "old").rename(project.root / "new")

    assert project.run().outcomes == {"passed": 1}
