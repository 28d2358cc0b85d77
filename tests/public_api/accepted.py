"""Every form of an argument that the constructors take. This file is both run and type-checked."""

from datetime import timedelta
from pathlib import Path
from typing import Any, assert_type

from pytest_reeval import (
    AgentTools,
    Environment,
    Layer,
    Setup,
    acp,
    claude_code,
    command_harness,
    directory,
    docker,
    fake_harness,
    fake_judge,
    file,
    function_harness,
    git,
    mcp,
    openrouter,
    plugin,
    secret,
    skill,
)
from pytest_reeval.harness.base import Harness

for timeout in ("90s", 90, 1.5, timedelta(minutes=1)):
    Setup("make", timeout=timeout)
    claude_code(model="sonnet", start_timeout=timeout)

for path in ("src", Path("src")):
    file(path)
    directory(path, glob="*.py")
    git(path)
    skill.local(path, only="review", exclude=["*.log"])
    plugin.local(path, only="skills", build="npm ci")

claude_code("sonnet", gateway="vercel")
claude_code("sonnet", gateway=openrouter())
claude_code("sonnet", gateway={"kind": "direct"})

docker(install="apt-get update", cpus=1, host="remote")
docker(install=["a", "b"], cpus=0.5, host=("one", "two"))

git("github:acme/shop", token="GITHUB_TOKEN")
git("github:acme/shop", token=secret("GITHUB_TOKEN"))
plugin.npm(Path("/packages/tools"), only=["skills", "mcp"], build=["a", "b"])
plugin.git("github:acme/tools", build={"run": "npm ci", "cwd": "server"})
skill.inline("a", description="A.", content="A.", files={"a.txt": b"a"})

mcp.stdio("node", ("a.js",), env={"PORT": 80, "KEY": secret(hosts=["a.example.com"])})
mcp.http("https://example.com", headers={"Authorization": secret("DOCS")})
mcp.mock({"name": "now", "returns": {"hour": 12}})
tools = [{"name": "now", "parameters": {"zone": "string"}, "returns": ["noon", "one"]}]
mcp.mock(tools)

Environment("files", files=file("a.txt"), rules=file("RULES.md"))
Environment("files", files=[directory("a"), {"b": "text"}], rules=Path("RULES.md"))
Environment("files", files={"a": "text", "b": b"", "c": Path("c"), "d": [directory("d")]})
Environment("setup", setup=Setup("a"), egress="deny-all")
Environment("setup", setup=["a", Setup("b"), {"run": "c", "timeout": 5}])
Environment("skills", skills=[skill.local("a"), skill.npm("b")], plugins=plugin.local("c"))
Environment(
    name="as-data",
    workspace={"kind": "git", "repo": "github:acme/shop"},
    files={"a": {"kind": "file", "path": "a"}},
    env={"KEY": {"kind": "secret", "expose": True}},
    skills={"source": "local", "path": "a"},
    mcp={"a": {"kind": "stdio", "command": "a"}, "b": mcp.sse("https://example.com")},
    egress={"allow": ["example.com"]},
    sandbox={"kind": "docker", "memory": "1g"},
)

child = Environment("base").extend("child", sandbox=docker()).with_layer(Layer("top", rules="A."))
assert_type(child, Environment)
assert_type(child.name, str)

script = [[{"write": {"a.txt": "one"}}, {"reply": "One."}], [{"reply": "Two."}]]
fake_harness(script=script, flake_rate=1)
fake_harness(script=[[{"sleep": "1s"}, {"mcp": "a/b"}]], with_skill={"text": "Ahoy"})
fake_judge(1)
fake_judge(score=lambda shown: len(shown["output"]) / 100)


async def async_agent(prompt: str, tools: AgentTools) -> str:
    return (await tools.exec(prompt)).output


def blocking_agent(prompt: str, tools: Any) -> str:
    return str(tools.exec(prompt).output)


harnesses: list[Harness] = [
    function_harness(async_agent, rules=None),
    function_harness(blocking_agent),
    function_harness("json:dumps"),
    command_harness("agent --quiet"),
    acp(["agent", "--acp"], mcp=["http"]),
]
