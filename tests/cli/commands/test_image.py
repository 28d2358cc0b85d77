EVAL = "async def test_a(c):\n    assert await c.exec('true')\n"
REAL = "harness: {kind: claude-code, model: claude-sonnet-4-5}\n"


def test_image_build_needs_no_key_and_a_failed_step_exits_3(project, ask, docker_engine):
    project.config(REAL)
    project.evals(EVAL)
    code, envelope = ask("image", "build")
    (image,) = envelope["data"]["images"].values()
    assert code == 0
    assert docker_engine.inspect_image(image)
    (mounts,) = envelope["data"]["volumes"].values()
    assert list(mounts.values()) == ["/.reeval", "/opt/reeval/agents/claude-code"]
    assert all(map(docker_engine.inspect_volume, mounts))

    project.config(REAL + "sandbox: {kind: docker, install: [exit 7]}")
    code, envelope = ask("image", "build")
    assert (code, envelope["errors"][0]["code"]) == (3, "IMAGE_CONFIG")
