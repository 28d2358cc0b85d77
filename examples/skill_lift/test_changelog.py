"""Does a skill help, over several projects?

    pytest examples/skill_lift
    pytest examples/skill_lift --reeval-runs=20 --reeval-early-stop

Each case has its own workspace, and the Layer puts the skill on top of whichever that is. The
cases are pooled into one lift, which must be at least 10 points at the low end of its interval.
"""

import pytest

from pytest_reeval import Attempt, Environment, Layer, skill

CHANGELOGS = {
    "new": "# Changelog\n\n",
    "released": "# Changelog\n\n## 1.0.0\n\n- First release.\n\n",
    "untidy": "changes\n\n* stuff\n\n",
}


def project(name):
    environment = Environment(name, files={"CHANGELOG.md": CHANGELOGS[name]})
    return pytest.param(name, marks=pytest.mark.reeval(environment=environment))


with_skill = Layer("with-skill", skills=[skill.local("skills/changelog")])


@pytest.mark.reeval(runs=5)
@pytest.mark.compare(variants=[with_skill], gate="none", min_lift=0.1)
@pytest.mark.parametrize("name", [project(name) for name in CHANGELOGS])
async def test_writes_an_entry(c: Attempt, name):
    turn = await c.send("Add to the changelog that we fixed a bug. The ticket is 42.")

    with c.soft():
        assert turn.changed("CHANGELOG.md"), "edits the changelog"
        assert await c.has_file("CHANGELOG.md", "## Unreleased"), "files it under Unreleased"
        assert await c.has_file("CHANGELOG.md", "(#42)"), "cites the ticket"
        assert await c.has_file("CHANGELOG.md", CHANGELOGS[name].split()[-1]), "keeps the rest"
