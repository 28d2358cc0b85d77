EVALS = """
def agent(command):
    return pytest.mark.reeval(harness=fake_harness(script=[[{"exec": command}]]))

@agent("echo '[alias] hi = !echo hi' > ~/.gitconfig")
async def test_home(c):
    await c.send("Add an alias.")
    assert await c.exec("git hi")

@agent("touch $TMPDIR/answer")
async def test_tmp(c):
    await c.send("Leave it in the temporary folder.")
    assert await c.exec("test -f $TMPDIR/answer")

@agent("touch $TMPDIR/scratch answer")
async def test_scratch(c):
    await c.send("Leave it here.")
    assert await c.exec("test -f answer")
"""


def test_a_regrade_does_not_score_what_depends_on_work_outside_the_workspace(project):
    project.evals(EVALS)
    assert project.run().outcomes == {"passed": 3}

    again = project.run("--reeval-regrade=latest")

    assert again.of("test_scratch")["outcome"] == "pass"
    for name, left in (("test_home", "~/.gitconfig"), ("test_tmp", "$TMPDIR/answer")):
        assert again.of(name)["error"]["code"] == "NOT_RESTORABLE"
        assert f"also left {left}" in again.of(name)["error"]["message"]
