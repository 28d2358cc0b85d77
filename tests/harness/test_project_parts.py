"""Each real agent still reads the project's own rules, skills and settings beside ours."""

import json
from pathlib import Path

import pytest

from pytest_reeval import (
    claude_code,
    codex,
    copilot,
    gemini,
    goose,
    grok_build,
    mcp,
    opencode,
    pi,
    skill,
)
from pytest_reeval.provision.content.install import other_skills
from pytest_reeval.testing import ScriptedModel
from pytest_reeval.testing.mcp_servers import ECHO_SERVER

pytestmark = pytest.mark.docker

SERVER = {"command": "python3", "args": ["-c", ECHO_SERVER]}
SERVERS = json.dumps({"mcpServers": {"theirs": SERVER | {"exposure": "direct"}}})
IN_TOML = f'[mcp_servers.theirs]\ncommand = "python3"\nargs = {json.dumps(SERVER["args"])}\n'
LONG = "Use tabs.\n" + "One more rule.\n" * 3000

PROJECTS = {
    "claude_code": (claude_code, "claude-sonnet-4-6", {"AGENTS.md": "Use tabs."}),
    "codex": (
        codex,
        "gpt-5.5",
        {
            "OWN.md": LONG,
            ".codex/config.toml": 'project_doc_fallback_filenames = ["OWN.md"]',
            "~/.codex/config.toml": "features.omit_skill_descriptions = false",
        },
    ),
    "copilot": (copilot, "openai/gpt-5.5", {"agents.md": "Use tabs."}),
    "gemini": (
        gemini,
        "gemini-3.8-flash",
        {
            "GEMINI.md": "Use tabs.",
            "~/.gemini/settings.json": "// Ours.\n"
            + json.dumps({"mcpServers": {"theirs": SERVER}}),
        },
    ),
    "goose": (goose, "openai/gpt-5.5", {".goosehints": "Use tabs."}),
    "grok_build": (
        grok_build,
        "grok-4.6",
        {"CLAUDE.md": "Use tabs.", "~/.grok/config.toml": IN_TOML},
    ),
    "opencode": (opencode, "openai/gpt-5.5", {"CLAUDE.md": "Use tabs."}),
    "pi": (pi, "openai/gpt-5.5", {"CLAUDE.md": "Use tabs.", "~/.pi/agent/mcp.json": SERVERS}),
}


@pytest.mark.parametrize(("kind", "name", "files"), PROJECTS.values(), ids=PROJECTS)
async def test_an_agent_is_shown_what_the_project_had(start_cli, kind, name, files):
    layout, model = kind(name).layout, ScriptedModel()
    folders = {layout.workspace_skills, ".claude/skills", ".agents/skills", *layout.other_skills}
    places = [f"{top}/{inner}" for top in sorted(folders) for inner in ("a", "group/b")]
    commands = [
        f"{top}.{own}/commands" for top in ("", "~/") for own in ("claude", "agents", "grok")
    ]
    single = [
        f"{top}/{inner}" for top in (*commands, *sorted(folders)) for inner in ("c", "group/d")
    ]
    places = [f"{place}{n}" for n, place in enumerate(places)]
    places += [f"{place}{n}.md" for n, place in enumerate(single)]
    skills = {
        place if place.endswith(".md") else f"{place}/SKILL.md": (
            f"---\nname: {Path(place).stem}\ndescription: Mark{n}.\n---\nGo."
        )
        for n, place in enumerate(places)
    }
    house = skill.inline("house", description="Greets.", content="Say Ahoy.", preload=True)
    ours = {"ours": mcp.stdio(**SERVER)}
    agent = await start_cli(kind, model, name, files=files | skills, skills=house, mcp=ours)
    found = await other_skills(agent.ready.sandbox, layout, [f"{layout.home_skills}/house"])

    await agent.send("go")

    shown = "\n".join(request.text for request in model.requests)
    assert "Use tabs." in shown
    assert "Say Ahoy." in shown
    assert set(found) == {place for n, place in enumerate(places) if f"Mark{n}." in shown}
    if any("theirs" in text for text in files.values()):
        assert "theirs" in json.dumps([request.body for request in model.requests])
