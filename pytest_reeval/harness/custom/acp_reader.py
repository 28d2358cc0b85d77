"""Turns the session updates of the Agent Client Protocol into a transcript.

The protocol leaves nearly all of a tool call optional, and each agent fills in different parts. A
call is therefore recognised by its kind if it has one, and otherwise by its name.
"""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Iterable
from typing import Any

from pytest_reeval.harness.activity import mcp_tool
from pytest_reeval.harness.reader import Json
from pytest_reeval.harness.transcript import Message, Other, Reasoning, ToolCall, Transcript
from pytest_reeval.spec.layout import InstalledParts

_EDITOR_UPDATES = (
    "available_commands_update",
    "config_option_update",
    "current_mode_update",
    "session_info_update",
    "usage_update",
    "user_message_chunk",
)
_BY_KIND = {"execute": "shell", "read": "read", "edit": "edit", "fetch": "web_fetch"}
_BY_NAME = {"shell": "shell", "bash": "shell", "read": "read", "write": "write", "edit": "edit"}
_SKILL = re.compile(r"(\w+[ _])?skill(:.*)?", re.IGNORECASE)
_SEARCH_DEPTH = 4


class AcpReader:
    """Reads the updates of one turn."""

    def __init__(self, transcript: Transcript, workspace: str, installed: InstalledParts) -> None:
        self.transcript = transcript
        self._workspace = workspace
        self._installed = installed
        self._calls: dict[str, Json] = {}
        self._recorded: dict[str, ToolCall] = {}
        self._chunks: list[str] = []
        self._message: object = None

    @property
    def text(self) -> str:
        """The last message, whole even if other events came between its chunks."""
        return "".join(self._chunks)

    def read(self, update: Json) -> None:
        match update:
            case {"sessionUpdate": "agent_message_chunk", "content": {"text": str(text)}}:
                if (message := (update.get("messageId"), len(self._calls))) != self._message:
                    self._message, self._chunks = message, []
                self._chunks.append(text)
                self.transcript.add_fragment(Message(text))
            case {"sessionUpdate": "agent_thought_chunk", "content": {"text": str(text)}}:
                self.transcript.add_fragment(Reasoning(text))
            case {"sessionUpdate": "tool_call" | "tool_call_update", "toolCallId": str(id)}:
                self._read_call(id, update)
            case {"sessionUpdate": kind} if kind in _EDITOR_UPDATES:
                pass
            case _:
                self.transcript.add(Other(update))

    def read_permission_request(self, call: Json) -> None:
        """Record the call, since some agents announce one only by asking for permission."""
        if isinstance(id := call.get("toolCallId"), str) and id not in self._calls:
            self._read_call(id, call)

    def _read_call(self, id: str, update: Json) -> None:
        call = self._calls.setdefault(id, {"name": _native_name(id, update)})
        if _has_ended(call):
            self.transcript.add(Other(update))
            return
        call.update({key: value for key, value in update.items() if value is not None})
        tool, input = self._canonical(call)
        record = ToolCall(id=id, tool=tool, native=str(call["name"]), input=input)
        if id not in self._recorded:
            self.transcript.add(record)
        elif record != self._recorded[id]:
            self.transcript.revise(record)
        self._recorded[id] = record
        if _has_ended(call):
            # Most agents report a command as completed whatever its exit code is.
            code = _find(call.get("rawOutput"), ("exit_code", "exitCode", "exit"))
            ok = call["status"] == "completed" and not (tool == "shell" and code)
            self.transcript.finish(id, _output(call), ok=ok)

    def _canonical(self, call: Json) -> tuple[str, Json]:
        """Return the call's canonical tool and its input."""
        name, title = str(call["name"]), str(call.get("title", ""))
        given = call["rawInput"] if isinstance(call.get("rawInput"), dict) else {}
        kind = _BY_KIND.get(str(call.get("kind")))
        # A name that is only the title may be a command or a path that starts like a server's name.
        if not (kind and name == title) and (tool := self._mcp_tool(name)):
            return tool, given
        if not kind and _SKILL.fullmatch(name):
            named = (
                word for word in re.findall(r"[\w-]+", title) if word in self._installed.skills
            )
            return "skill", given | {"name": _find(given, ("name", "skill")) or next(named, "")}
        match tool := _BY_NAME.get(name.lower()) or kind:
            case "shell":
                return tool, given | {"command": _find(given, ("command", "cmd")) or title}
            case "web_fetch":
                return tool, {"url": title} | given
            case "read" | "write" | "edit":
                return self._file_tool(tool, call, given)
        return name, given

    def _mcp_tool(self, name: str) -> str | None:
        for server in sorted(self._installed.servers, key=len, reverse=True):
            spelled = r"[\W_]".join(map(re.escape, re.split(r"[\W_]", server)))
            if found := re.fullmatch(rf"(?:mcp[\W_]+)?{spelled}[_:/.-]+ ?([\w.-]+)", name):
                return mcp_tool(server, found[1])
        return None

    def _file_tool(self, tool: str, call: Json, given: Json) -> tuple[str, Json]:
        input = dict(given)
        sources = [given, call.get("locations"), call.get("content")]
        if path := _find(sources, ("path", "file_path", "filePath")):
            input["path"] = posixpath.normpath(str(path)).removeprefix(f"{self._workspace}/")
        match call.get("content"):
            case [{"type": "diff", "newText": str(text)} as diff] if not diff.get("oldText"):
                return "write", {"content": text} | input
        return tool, input


def _native_name(id: str, call: Json) -> object:
    """Return the agent's name for the tool.

    The protocol's `name` is new. Older agents put it in `_meta`, the id or the first title.
    """
    named = call.get("name") or _find(call.get("_meta"), ("toolName",))
    return named or id.rpartition("__")[0] or call.get("title") or "tool"


def _has_ended(call: Json) -> bool:
    return call.get("status") in ("completed", "failed")


def _output(call: Json) -> str:
    blocks = call["content"] if isinstance(call.get("content"), list) else ()
    texts = [str(text) for block in blocks if (text := _find(block, ("text",)))]
    raw = call.get("rawOutput")
    raw = raw if isinstance(raw, str) else _find(raw, ("output", "content"))
    return "\n".join(texts) or (raw if isinstance(raw, str) else "")


def _find(value: object, keys: Iterable[str]) -> Any:
    """Return the least deeply nested value that is under one of these keys."""
    level = [value]
    for _ in range(_SEARCH_DEPTH):
        objects = [each for each in level if isinstance(each, dict)]
        for each, key in itertools.product(objects, keys):
            if each.get(key) is not None:
                return each[key]
        lists = [each for each in level if isinstance(each, list)]
        level = [*(v for each in objects for v in each.values()), *(v for e in lists for v in e)]
    return None
