EVAL = "async def test_a(c):\n    assert await c.exec('true')\n"


def test_clean_removes_debug_data_and_never_a_record(project, ask, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{project.root}/no.sock")
    project.evals(EVAL)
    first, second = (project.run().record["runId"] for _ in range(2))

    assert ask("clean")[1]["data"]["debug"] == []
    assert ask("clean", "--keep", "1")[1]["data"]["debug"] == [first]

    assert [path.name for path in project.root.glob(".reeval/debug/*")] == [second]
    assert len(project.records()) == 2
    assert ask("clean", "--images")[1]["errors"][0]["code"] == "ENGINE_UNAVAILABLE"
