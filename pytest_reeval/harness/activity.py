"""Questions about a transcript that matchers and reports both ask."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from pytest_reeval.harness.transcript import Event, ToolCall

CANONICAL_TOOLS = {
    *("shell", "read", "write", "edit", "glob", "grep"),
    *("skill", "web_search", "web_fetch", "agent", "todo"),
}
"""The tool names that are the same for every harness, besides those that `mcp_tool` makes."""

_SKILL_FILE = re.compile(r"(?<![\w.-])skills/([\w.@+-]+)/")
_MCP_TOOL = re.compile(r"mcp__(.+?)__.+")
_READER = re.compile(r"\s*(?:cat|sed|head|tail|less|more|nl|awk|grep|rg|bat)\s")
_COMMAND_SEPARATOR = re.compile(r"&&|\|\||[;\n|]")


def mcp_tool(server: str, tool: str) -> str:
    """Return the canonical name of an MCP server's tool."""
    return f"mcp__{server}__{tool}"


def tool_calls(events: Iterable[Event]) -> list[ToolCall]:
    return [event for event in events if isinstance(event, ToolCall)]


def is_tool(call: ToolCall, name: str | re.Pattern[str]) -> bool:
    """Return whether the call's canonical or native name is the string, or matches the pattern."""
    names = (call.tool, call.native)
    return name in names if isinstance(name, str) else any(map(name.search, names))


def skills_used(events: Iterable[Event]) -> set[str]:
    """Return the skills that the agent loaded with a tool, or by reading their files.

    A plugin's skill is included under both of its names, such as "review:lint" and "lint".
    """
    used: set[str] = set()
    for call in tool_calls(events):
        # A failed command counts too, since it may have read the skill before it failed.
        if call.tool == "shell":
            for command in _COMMAND_SEPARATOR.split(str(call.input.get("command", ""))):
                if _READER.match(command):
                    used.update(_SKILL_FILE.findall(command.partition(" >")[0]))
        elif call.ok is False:
            continue
        elif call.tool == "read":
            used.update(_SKILL_FILE.findall(str(call.input.get("path", ""))))
        elif call.tool == "skill" and (name := str(call.input.get("name", "")).lstrip("/")):
            used.update((name, name.rpartition(":")[2]))
    return used


def servers_used(events: Iterable[Event]) -> set[str]:
    """Return the MCP servers that were called."""
    return {named[1] for call in tool_calls(events) if (named := _MCP_TOOL.fullmatch(call.tool))}


def servers_failing(events: Sequence[Event]) -> set[str]:
    """Return the MCP servers that were called, and for which no call succeeded."""
    return servers_used(events) - servers_used(call for call in tool_calls(events) if call.ok)
