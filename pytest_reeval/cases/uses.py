"""Working out which of a case's tool names a tool call counts as.

A case can name a mock tool, a tool of the harness, or a built-in name such as `read_file`.
"""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Collection, Iterator
from typing import Any

from pytest_reeval.harness.activity import mcp_tool
from pytest_reeval.harness.transcript import ToolCall

SERVER = "tools"
"""The name of the MCP server that serves a case's mock tools."""

ToolUse = tuple[str, dict[str, Any]]
"""A tool's name, and its arguments."""

_IN_A_SKILL = re.compile(r"(?<![\w.-])skills/[\w.@+-]+(?:/(.*))?$")
_LISTING_TOOLS = {"glob", "ls", "list", "list_dir", "list_directory", "tree"}
_LISTERS = {"ls", "find", "tree", "fd"}
_READERS = {"cat", "head", "tail", "less", "more", "nl", "bat", "sed"}
_RUNNERS = re.compile(r"(python[\d.]*|node|bash|sh|zsh|ruby|perl|php|deno|bun|uv|npx|tsx|env|run)")
_OPERATORS = "();<>|&\n"


def uses_of(call: ToolCall, mocks: Collection[str]) -> list[ToolUse]:
    """Return all the uses that one call counts as. A shell command may be several, in order."""
    if (name := call.tool.removeprefix(mcp_tool(SERVER, ""))) != call.tool:
        return [(name, call.input), (call.tool, call.input)]
    own = [(name, call.input) for name in dict.fromkeys((call.tool, call.native))]
    built_in = list(_built_in(call))
    # Some agents have a read_file of their own, which must not count twice, or for a skill's file.
    hidden = {"read_file", "write_file", "list_files"} if built_in else set()
    uses = [*(use for use in own if use[0] not in hidden), *built_in]
    return [use for use in uses if use[0] not in mocks]


def _built_in(call: ToolCall) -> Iterator[ToolUse]:
    path = str(call.input.get("path", ""))
    if call.tool == "read":
        yield _read(path)
    elif call.tool in ("write", "edit"):
        yield "write_file", {k: v for k, v in call.input.items() if k in ("path", "content")}
    elif call.tool.lower() in _LISTING_TOOLS:
        yield _list(*map(str, call.input.values()))
    elif call.tool == "shell":
        yield from _in_shell(str(call.input.get("command", "")))


def _read(path: str) -> ToolUse:
    if found := _IN_A_SKILL.search(path):
        return "read_skill_file", {"path": found[1] or "."}
    return "read_file", {"path": path}


def _list(*paths: str) -> ToolUse:
    return "list_skill_files" if any(map(_IN_A_SKILL.search, paths)) else "list_files", {}


def _in_shell(line: str) -> Iterator[ToolUse]:
    """Yield the built-in tools that the commands of a shell line amount to."""
    folder = ""
    for words, written in _commands(line):
        paths = [posixpath.normpath(posixpath.join(folder, word)) for word in words]
        named = [path for word, path in zip(words[1:], paths[1:], strict=True) if word[:1] != "-"]
        program = posixpath.basename(words[0]) if words else ""
        if program == "cd":
            folder = next(iter(named), "")
        elif program in _LISTERS or words[:2] == ["rg", "--files"]:
            yield _list(*named or [folder])
        elif program == "tee" or (program == "sed" and "-i" in words):
            written += words[-1:]
        elif program in _READERS:
            files = named[1:] if program == "sed" else named
            yield from (_read(path) for path in files if not posixpath.basename(path).isdigit())
        else:
            yield from _script(words, paths)
        for path in written:
            if not path.startswith("/dev/"):
                yield "write_file", {"path": posixpath.normpath(posixpath.join(folder, path))}


def _script(words: list[str], paths: list[str]) -> Iterator[ToolUse]:
    """Yield `run_script` if a command runs a file of a skill, directly or by an interpreter."""
    for index, (word, path) in enumerate(zip(words, paths, strict=True)):
        if not (_RUNNERS.fullmatch(posixpath.basename(word)) or word[:1] == "-" or "=" in word):
            found = _IN_A_SKILL.search(path) if "/" in word or index else None
            if found and found[1]:
                arguments = words[index + 1 :]
                yield "run_script", {"path": found[1]} | ({"args": arguments} if arguments else {})
            return


def _commands(line: str) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each command's words, and the files that its output is redirected to."""
    # The text of a here-document is no command.
    line = re.sub(r"<<-?\s*['\"]?(\w+)['\"]?(.*)\n(?s:.*?)^\s*\1$", r"\2", line, flags=re.MULTILINE)
    lexer = shlex.shlex(re.sub(r"(?<!\S)\d(?=>)|\\\n", "", line), None, True, _OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        tokens = iter([*lexer, ";"])
    except ValueError:
        return
    words: list[str] = []
    written: list[str] = []
    for token in tokens:
        if token in (">", ">>", "&>"):
            written.append(next(tokens))
        elif token == ">&":
            next(tokens)
        elif token.strip(_OPERATORS) or not token:
            words.append(token)
        elif token != "<":
            yield words, written
            words, written = [], []
