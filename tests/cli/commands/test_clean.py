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


def test_a_listed_engine_that_is_down_is_not_taken_for_swept(project, ask):
    hosts = [f"unix://{project.root}/{name}.sock" for name in "ab"]
    project.config(f"sandbox: {{kind: docker, host: {hosts}}}")

    code, answer = ask("clean")

    assert code == 2
    assert [error["code"] for error in answer["errors"]] == ["ENGINE_UNAVAILABLE"] * 2
