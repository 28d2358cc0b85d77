import re

import pytest

from pytest_reeval.harness.activity import is_tool, servers_used, skills_used
from pytest_reeval.harness.transcript import Message, ToolCall


def call(tool, ok=True, **input):
    return ToolCall(tool=tool, native="Native", input=input, ok=ok)


@pytest.mark.parametrize(
    ("event", "used"),
    [
        (call("skill", name="house"), {"house"}),
        (call("skill", name="review:lint"), {"review:lint", "lint"}),
        (call("skill", name="absent", ok=False), set()),
        (call("read", path="/home/reeval/.agents/skills/house/SKILL.md"), {"house"}),
        (call("read", path="skills/house/notes/a.md"), {"house"}),
        (call("read", path="my-skills/house/SKILL.md"), set()),
        (call("read", path="skills/absent/SKILL.md", ok=False), set()),
        (call("write", path="skills/house/SKILL.md"), set()),
        (call("shell", command="cd x && sed -n 1,99p '~/.agents/skills/a/SKILL.md'"), {"a"}),
        (
            call("shell", command="cat skills/a/SKILL.md skills/b/SKILL.md; false", ok=False),
            {*"ab"},
        ),
        (call("shell", command="cat notes > skills/house/SKILL.md"), set()),
        (call("shell", command="cat notes >skills/house/SKILL.md"), set()),
        (call("shell", command="rm -r skills/house/"), set()),
        (call("shell", command=["not", "text"]), set()),
        (Message("I read skills/house/SKILL.md"), set()),
    ],
)
def test_skills_used(event, used):
    assert skills_used([event]) == used


def test_servers_used():
    tools = ("mcp__docs__search", "mcp__review:db__run__now", "shell", "mcp__")

    assert servers_used(map(call, tools)) == {"docs", "review:db"}


@pytest.mark.parametrize(
    ("name", "matches"),
    [
        ("shell", True),
        ("Native", True),
        ("shel", False),
        (re.compile("^sh"), True),
        (re.compile("tive"), True),
        (re.compile("bash"), False),
    ],
)
def test_is_tool(name, matches):
    assert is_tool(call("shell"), name) is matches
