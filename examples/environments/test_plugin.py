"""A Claude Code plugin with a skill and a hook."""

import pytest

from pytest_reeval import Attempt, Environment, plugin

plugged = Environment("plugged", plugins=[plugin.local("plugins/release")])


@pytest.mark.reeval(environment=plugged)
async def test_writes_release_notes(c: Attempt):
    turn = await c.send("Write the release notes: totals can no longer be negative.")

    with c.soft():
        assert await c.has_file("~/release-hook-ran"), "the hook runs"
        assert turn.called_skill("release-notes"), "loads the skill"
        assert await c.has_file("NOTES.md", "## Fixed"), "follows it"
