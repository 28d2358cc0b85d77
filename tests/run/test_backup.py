def test_a_run_whose_files_are_deleted_under_it_ends_whole(project):
    project.evals("""
        import glob, shutil

        @pytest.mark.reeval(runs=4, concurrent=False)
        async def test_e(c):
            await c.send("go")
            assert glob.glob(".reeval/live/*.lock")
            if c.n in (2, 4):
                shutil.rmtree(".reeval")
            assert await c.has_file("greet.txt")
    """)
    result = project.run()

    assert (result.code, result.record["status"]) == (0, "complete")
    assert "were deleted while it ran" in result.out
    assert (project.root / ".reeval/.gitignore").exists()
    for attempt in result.attempts:
        assert "+Hello" in (project.folder(result, attempt) / "diff.patch").read_text()
        assert (project.folder(result, attempt) / "attempt.json").exists()
