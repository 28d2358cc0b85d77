"""Whether the agent finds a skill, and follows it."""

import pytest

from pytest_reeval import Attempt, Environment, skill

styled = Environment("styled", skills=[skill.local("skills/commit-style")])


@pytest.mark.reeval(environment=styled)
async def test_follows_the_commit_style(c: Attempt):
    turn = await c.send("Reply with only a commit message for: totals can no longer be negative.")

    assert turn.called_skill("commit-style"), "loads the skill"
    assert "fix: " in turn.text, "follows it"
