"""A resume compares the prompts themselves, for a source that no fingerprint sees."""

# `eval` hides the file's name from the search.
EVALS = """
import random
from email.utils import make_msgid

def unseen():
    return eval("open('prompt').read()")

@pytest.mark.reeval(runs=3)
class TestAll:
    async def test_changed(self, c):
        await send(c, unseen())

    async def test_numbers(self, c, tmp_path):
        await send(c, f"Use {tmp_path} and {make_msgid(domain='a')}.")

    async def test_by_run(self, c):
        await send(c, "Late." if c.n > 2 else "Early.")

    async def test_by_chance(self, c):
        await send(c, random.choice([unseen()]))

async def send(c, prompt):
    assert await c.send(prompt)
"""
OUTAGE = """
import os

def pytest_runtest_setup(item):
    if "run3" in item.name and os.path.exists("down"):
        raise RuntimeError("down")
"""


def test_only_a_prompt_that_has_changed_is_refused(project):
    project.evals(EVALS)
    project.write("conftest.py", OUTAGE)
    project.write("prompt", "Say hello.")
    project.write("down", "")
    assert project.run().outcomes == {"passed": 8, "errors": 4}
    (project.root / "down").unlink()

    project.write("prompt", "Say goodbye.")
    (refused,) = (each for each in project.resume().attempts if each["outcome"] != "pass")

    assert "test_changed" in refused["id"]
    assert (refused["error"]["code"], refused.get("turns", [])) == ("INPUT_CHANGED", [])
    project.write("prompt", "Say hello.")
    assert project.resume().outcomes == {"passed": 12}
