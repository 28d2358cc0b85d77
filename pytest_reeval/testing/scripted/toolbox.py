"""Turns a step into a call of whichever tool an agent has for it."""

from __future__ import annotations

import json
import posixpath
import re
import shlex
from collections.abc import Callable

from pytest_reeval.testing.scripted.exchange import (
    LOOKUP,
    Call,
    Json,
    Request,
    Tool,
    Unscripted,
    new_id,
)

_TOOLS = {
    "shell": ("bash", "shell", "exec_command", "run_shell_command"),
    "write": ("write", "write_file", "create"),
    "read": ("read", "read_file", "view"),
    "skill": ("skill", "activate_skill", "load_skill"),
    "agent": ("agent", "task", "invoke_agent", "delegate"),
}
"""What agents call their tools, in lower case."""

_PARAMETERS = {
    "command": ("command", "cmd"),
    "path": ("file_path", "filePath", "path"),
    "content": ("content", "file_text"),
    "name": ("skill", "name"),
    "prompt": ("prompt", "instructions"),
}


class NotLoaded(Exception):
    """The agent offers a tool only after this call."""

    def __init__(self, lookup: Call) -> None:
        self.lookup = lookup


class Toolbox:
    """The tools that one request offers."""

    def __init__(self, request: Request, workspace: str) -> None:
        self._request = request
        self._workspace = workspace
        self._tools = {tool.name.lower(): tool for tool in request.tools}

    def shell(self, command: str) -> Call:
        if call := self._use("shell", command=command):
            return call
        # Codex's code mode: one tool takes JavaScript, which calls all the others.
        if (script := self._tools.get("exec")) and script.schema is None:
            return Call(script, f"text(await tools.exec_command({json.dumps({'cmd': command})}))")
        raise self._lacks("a shell")

    def write(self, path: str, content: str) -> Call:
        path = posixpath.join(self._workspace, path)
        if call := self._use("write", path=path, content=content):
            return call
        if (patch := self._tools.get("apply_patch")) and patch.schema is None:
            added = "".join(f"+{line}\n" for line in content.splitlines())
            return Call(patch, f"*** Begin Patch\n*** Add File: {path}\n{added}*** End Patch\n")
        folder, file, text = map(shlex.quote, (posixpath.dirname(path), path, content))
        return self.shell(f"mkdir -p {folder} && printf %s {text} > {file}")

    def read(self, path: str) -> Call:
        path = posixpath.join(self._workspace, path)
        return self._use("read", path=path) or self.shell(f"cat {shlex.quote(path)}")

    def skill(self, name: str) -> Call:
        if call := self._use("skill", name=name):
            return call
        if listed := re.search(rf"/[\w./-]*/{re.escape(name)}/SKILL\.md", self._request.text):
            return self.read(listed[0])
        raise self._lacks(f'the skill "{name}"')

    def mcp(self, server: str, name: str, input: Json) -> Call:
        # Each agent joins the two names in its own way, so only their words are compared.
        wanted = _words(f"{server} {name}")
        what = f'the MCP tool "{server}/{name}"'
        return self._find(lambda found: _words(found)[-len(wanted) :] == wanted, input, what)

    def agent(self, prompt: str) -> Call:
        if call := self._use("agent", prompt=prompt):
            return call
        raise self._lacks("subagents")

    def native(self, name: str, input: Json) -> Call:
        return self._find(lambda found: found == name, input, f'the tool "{name}"')

    def _find(self, is_wanted: Callable[[str], bool], input: Json, what: str) -> Call:
        for tool in self._request.tools:
            if is_wanted(tool.name) or is_wanted(f"{tool.namespace} {tool.name}"):
                return Call(tool, input)
        # Claude Code only lists the names of most tools, until its model asks for one.
        if search := self._tools.get("toolsearch"):
            listed = re.findall(r"^[\w-]+$", self._request.text, re.M)
            if name := next(filter(is_wanted, listed), None):
                raise NotLoaded(Call(search, {"query": f"select:{name}"}, new_id(LOOKUP)))
        raise self._lacks(what)

    def _use(self, purpose: str, **values: str) -> Call | None:
        tool = next((self._tools[name] for name in _TOOLS[purpose] if name in self._tools), None)
        return Call(tool, _input(tool, values)) if tool else None

    def _lacks(self, what: str) -> Unscripted:
        offered = ", ".join(tool.name for tool in self._request.tools)
        return Unscripted(f"the script needs {what}, but the agent offers only: {offered}")


def _input(tool: Tool, values: dict[str, str]) -> Json:
    schema = tool.schema or {}
    properties = schema.get("properties", {})
    input = {name: example(properties.get(name, {})) for name in schema.get("required", ())}
    if "run_in_background" in properties:
        input["run_in_background"] = False
    for meaning, value in values.items():
        input[next((name for name in _PARAMETERS[meaning] if name in properties), meaning)] = value
    return input


def example(schema: Json) -> object:
    """Some value that a schema allows, for what a script does not say."""
    if choices := schema.get("enum"):
        return choices[0]
    by_type = {"boolean": False, "integer": 1, "number": 1, "array": [], "object": {}}
    return by_type.get(str(schema.get("type")).lower(), "Scripted.")


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())
