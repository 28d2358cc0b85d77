from pytest_reeval.testing import ScriptedModel

WORK = "image: postgres:16\nshopping_cart = []\nimport marigold\npassword: marigold\n"


def test_the_judge_is_shown_the_work_as_it_is_and_the_record_is_not(project, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "mock-Zq81hTr0pLx77Kd2")
    project.write(".env", "PW=postgres\nSTORAGE_KEY=shopping_cart\nSMTP_PASSWORD=marigold\n")
    with ScriptedModel(score=0.9) as model:
        judge = {"model": "anthropic/claude-haiku-5-5", "base_url": model.url}
        project.config(f"sandbox: {{kind: fake}}\njudge: {judge}")
        project.evals(f"""
            @pytest.mark.reeval(
                harness=fake_harness(files={{"a": {WORK!r}}}), env={{"PW": secret(expose=True)}}
            )
            async def test_a(c):
                await c.send("Go.")
                assert await c.judge("Is postgres pinned?")
        """)
        result = project.run()

    shown = model.requests[0].text
    for line in ("Is postgres", "postgres:16", "shopping_cart = []", "import marigold"):
        assert line in shown
    assert "password: [REDACTED]" in shown
    files = [path for path in project.folder(result, result.attempt).rglob("*") if path.is_file()]
    written = "".join(path.read_text() for path in files)
    assert "[REDACTED]:16" in written
    assert not [word for word in ("postgres", "shopping_cart", "marigold") if word in written]
