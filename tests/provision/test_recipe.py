import dataclasses
import os
import subprocess
import sys

import pytest

from pytest_reeval import ReevalError, directory, file, git, mcp, plugin, secret, skill
from pytest_reeval.common.errors import Code, Exit
from pytest_reeval.provision.prepare import prepare
from pytest_reeval.sandbox.fake import FakeSandbox

SKILL = skill.inline("a", description="d", content="c")


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"egress": "deny-all"}, 'the fake sandbox cannot enforce egress "deny-all"'),
        ({"egress": {"allow": ["example.com"]}}, "cannot enforce egress"),
        ({"rules": "r", "layout": {"rules": None}}, "agent cannot load rules"),
        ({"skills": skill.npm("a"), "layout": {"home_skills": None}}, "cannot load skills"),
        ({"plugins": plugin.npm("a"), "layout": {"plugin_parts": frozenset()}}, "load plugins"),
        (
            {"mcp": {"s": mcp.sse("https://example.com")}, "layout": {"transports": {"stdio"}}},
            'agent cannot connect to the MCP server "s" over sse',
        ),
        (
            {
                "skills": skill.inline("a", description="d", content="c"),
                "files": {"~/.agents/skills/a/SKILL.md": "x"},
            },
            "is also where a skill",
        ),
        ({"files": {"a": "", "a/b": ""}}, "a cannot be both a file and the folder of a/b"),
        ({"rules": file("nope.md")}, "the file .*/tests/provision/nope.md does not exist. Paths"),
        ({"files": {"a": file(".")}}, "is not a file"),
        ({"skills": skill.local("nope")}, "environment e: the folder .*/nope does not exist"),
        ({"plugins": plugin.local("conftest.py")}, "is not a folder"),
        ({"skills": [SKILL, SKILL]}, 'lists two skills named "a"'),
        ({"files": directory(".", glob="*.nope")}, r"has no file that matches \*.nope"),
    ],
)
def test_what_stops_the_plan(recipe, fields, told):
    with pytest.raises(ReevalError, match=told) as caught:
        recipe(**fields).check()
    assert caught.value.code.exit is Exit.USAGE


def test_every_secret_is_listed_and_an_exposed_one_is_noted(recipe):
    made = recipe(
        env={"A": secret(expose=True)},
        workspace=git("github:a/b", token="E"),
        mcp={
            "x": mcp.stdio("x", env={"C": secret(hosts="example.com")}),
            "y": mcp.http("https://example.com", headers={"Authorization": "Bearer ${D}"}),
        },
    )
    made = dataclasses.replace(made, env={"A": "weaker", "B": secret("B", hosts="example.com")})
    assert [found.variable for found in made.secrets()] == ["A", "B", "C", "D", "E"]
    [note] = made.check()
    assert note.startswith("A is in the sandbox as its real value")


async def test_the_digest_is_of_content_and_not_of_place(recipe, host, folder):
    async def digest(name, body="x", mode=0o644, **fields):
        source = folder(name, {"SKILL.md": "---\nname: a\ndescription: d\n---", "run": body})
        (source / "run").chmod(mode)
        fields = {"env": {"A": secret(expose=True)}, "files": directory(source), **fields}
        return (await prepare(recipe(skills=skill.local(source), **fields), host)).digest

    base = await digest("a")
    host.variables["A"] = "another value"
    assert await digest("b", layout={"home_skills": "~/elsewhere"}) == base
    changed = [
        await digest("c", body="y"),
        await digest("d", mode=0o755),
        await digest("e", env={"A": secret("B", expose=True)}),
        await digest("f", setup="true"),
        await digest("g", rules="r"),
        await digest("h", mcp={"s": mcp.stdio("x")}),
        await digest("i", files={}),
        await digest("j", files={}, body="y"),
    ]
    assert len({base, *changed}) == 1 + len(changed)


def test_a_digest_is_the_same_in_every_process():
    script = """
from pytest_reeval import Environment
from pytest_reeval.provision.content.cache import digest
from pytest_reeval.spec.layout import Layout
layout = Layout(transports=frozenset(["stdio", "http", "sse"]))
print(digest(layout, Environment("e", files={"a": b"x"}, egress="proxy").layers))
"""
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    }
    assert len(digests) == 1


def test_a_real_network_is_refused_in_the_plan_if_the_backend_has_none(recipe):
    class Offline(FakeSandbox):
        launch_fields = ()

    recipe(sandbox=Offline()).check()
    with pytest.raises(ReevalError, match="cannot be launched with network=True") as raised:
        recipe(sandbox=Offline(), egress="allow-all").check()
    assert raised.value.code is Code.UNSUPPORTED
